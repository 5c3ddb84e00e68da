"""Classifier-free guidance."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dit.randomness import RowRandom

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(x, times, labels) to what the objective predicts, as a DiT is called."""


def drop_labels(y: Tensor, share: float, null_label: int, random: RowRandom) -> Tensor:
    """Training on the null label now and then is what makes guidance possible."""
    return y.masked_fill(random.uniform("label dropout") < share, null_label)


class Guidance(NamedTuple):
    scale: float = 1.0
    channels: int = 3
    null_label: int = 0
    interval: tuple[float, float] = (0.0, 1.0)
    """Progress runs from noise at 0 to the data at 1. Outside this, a step is unguided and makes no null call."""

    def at(self, progress: float, model: Denoiser) -> Denoiser:
        is_inside = self.interval[0] <= progress <= self.interval[1]
        return guided(model, self.scale, self.channels, self.null_label) if is_inside else model


def guided(model: Denoiser, scale: float, channels: int, null_label: int) -> Denoiser:
    """eps = eps_null + scale (eps_y - eps_null) on the first `channels` channels; the rest stay conditional.

    The paper guides three of the four noise channels. Scale 1 is no guidance, and makes no null call.
    Scale 0 is the null class alone, on every channel.
    """
    if scale == 1:
        return model
    if scale == 0:
        return lambda x, t, y: model(x, t, torch.full_like(y, null_label))

    def denoise(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        both = model(torch.cat([x, x]), torch.cat([t, t]), torch.cat([y, torch.full_like(y, null_label)]))
        conditional, null = both.chunk(2)
        pushed = torch.lerp(null[:, :channels], conditional[:, :channels], scale)
        return torch.cat([pushed, conditional[:, channels:]], dim=1)

    return denoise
