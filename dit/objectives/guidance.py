"""Guidance pushes a prediction away from a weaker one: that for the null class, or that of a weaker network."""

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
    weak: Denoiser | None = None
    """It is called in place of the network with the null class."""

    def at(self, progress: float, model: Denoiser) -> Denoiser:
        if self.scale == 1 or not self.interval[0] <= progress <= self.interval[1]:
            return model
        if weak := self.weak:
            return lambda x, t, y: _pushed(model(x, t, y), weak(x, t, y), self.scale, self.channels)
        return guided(model, self.scale, self.channels, self.null_label)


def without_middle(model: Callable[..., Tensor], null_label: int) -> Denoiser:
    """SPRINT's weak network has the null class, and skips the middle blocks."""
    return lambda x, t, y: model(x, t, torch.full_like(y, null_label), path_drop=True)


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
        return _pushed(conditional, null, scale, channels)

    return denoise


def _pushed(strong: Tensor, weak: Tensor, scale: float, channels: int) -> Tensor:
    return torch.cat([weak[:, :channels].lerp(strong[:, :channels], scale), strong[:, channels:]], dim=1)
