"""Helpers that make float32 exact on a GPU and fast on a CPU."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def exact_float32() -> AbstractContextManager:
    """Turn off TF32, with which cuDNN's float32 convolutions round their inputs to ten mantissa bits by default."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


class ConvolvedLinear(nn.Module):
    """Runs a linear layer on a CPU as a 1 x 1 convolution, which uses oneDNN instead of MKL. MKL is slow on AMD."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return F.linear(x, self.weight, self.bias)
        column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # channels-last, so this is a view and not a copy
        return F.conv2d(column, self.weight[..., None, None], self.bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
