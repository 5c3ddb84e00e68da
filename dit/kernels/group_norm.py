"""The ops between two VAE convolutions: y = x + bias + skip, then SiLU(group_norm(y)). There is no backward pass."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dit.kernels.ops import triton_op


def added_norm(
    x: Tensor, bias: Tensor | None, skip: Tensor | None, gain: Tensor, shift: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Return y and its activation, as channels-last (batch, channel, H, W). Without a `skip`, y is empty."""
    y = x.float() + (0 if bias is None else bias.view(-1, 1, 1)) + (0 if skip is None else skip)
    normed = F.silu(F.group_norm(y, groups, gain.float(), shift.float(), eps))
    y, normed = (each.to(x.dtype).contiguous(memory_format=torch.channels_last) for each in (y, normed))
    return x.new_empty(0) if skip is None else y, normed


fused_added_norm = triton_op(added_norm)
