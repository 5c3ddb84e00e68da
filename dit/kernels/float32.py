"""Computing in float32: exactly on a GPU, and quickly on a CPU."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def exact_float32() -> AbstractContextManager:
    """By default, cuDNN's float32 convolutions round their inputs to ten bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


class ConvolvedLinear(nn.Module):
    """On a CPU, a linear layer as a 1 x 1 convolution. That goes to oneDNN and not MKL, which is slow on AMD's."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return F.linear(x, self.weight, self.bias)
        column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # channels last, so nothing is copied
        return F.conv2d(column, self.weight[..., None, None], self.bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
