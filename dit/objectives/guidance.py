"""Classifier-free guidance."""

import torch
from torch import Tensor

from dit.objectives.ddpm.chain import Denoiser


def guided(model: Denoiser, scale: float, channels: int, null_label: int) -> Denoiser:
    """eps = eps_null + scale (eps_y - eps_null) on the first `channels` channels; the rest stay conditional.

    The paper guides three of the four noise channels. Scale 1 is no guidance, and makes no null call.
    """
    if scale == 1:
        return model

    def denoise(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        both = model(torch.cat([x, x]), torch.cat([t, t]), torch.cat([y, torch.full_like(y, null_label)]))
        conditional, null = both.chunk(2)
        pushed = torch.lerp(null[:, :channels], conditional[:, :channels], scale)
        return torch.cat([pushed, conditional[:, channels:]], dim=1)

    return denoise
