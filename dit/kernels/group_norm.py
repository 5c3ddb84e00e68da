"""Between two of the VAE's convolutions: y = x + bias + skip, and SiLU(group norm(y)). There is no backward pass."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dit.kernels.ops import triton_op


def added_norm(
    x: Tensor, bias: Tensor | None, skip: Tensor | None, gain: Tensor, shift: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    """The images are (batch, channel, H, W), with channels last in memory. Without a skip, y is left empty."""
    y = x.float() + (0 if bias is None else bias.view(-1, 1, 1)) + (0 if skip is None else skip)
    normed = F.silu(F.group_norm(y, groups, gain.float(), shift.float(), eps))
    y, normed = (each.to(x.dtype).contiguous(memory_format=torch.channels_last) for each in (y, normed))
    return x.new_empty(0) if skip is None else y, normed


fused_added_norm = triton_op(added_norm)
