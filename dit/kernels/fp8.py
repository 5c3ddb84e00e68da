"""Matmuls in fp8 (e4m3) with dynamic rowwise scaling of both operands.

Each row's scale comes from its own absolute maximum, so nothing saturates and an outlier costs other tokens no
precision. There is no amax history that would make a sample depend on its batch, or a step on the previous one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FP8 = torch.float8_e4m3fn
ALIGNMENT = 16
"""Both dimensions of a weight must be multiples of this."""
EXPONENT_BITS = 0x7F800000
LEAST_MAXIMUM = 2.0**-100
HEADROOM = 2.0**-7
"""This puts a row's largest fp8 value in [128, 256). The maximum of e4m3 is 448."""


class Quantised(NamedTuple):
    values: Tensor
    """The unquantised values, which carry the gradient. A kernel leaves them empty when gradients are off."""
    codes: Tensor
    scales: Tensor


Operand = Tensor | Quantised
"""The input of the next matmul. In fp8, the kernel that produces it has already quantised it."""


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fp8 values and their row scales (..., 1). Scales are powers of two, so scaling itself is exact."""
    x = x.detach().float()
    largest = x.abs().amax(-1, keepdim=True).clamp(min=LEAST_MAXIMUM)
    scales = (largest.view(torch.int32) & EXPONENT_BITS).view(torch.float32) * HEADROOM
    return (x / scales).to(FP8).contiguous(), scales.contiguous()


def empty_operand(like: Tensor, width: int, with_values: bool, with_codes: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Allocate the values, fp8 codes and scales for a kernel to fill. Outputs that are not needed have width 0."""
    rows = like.shape[:-1]
    return (
        like.new_empty(*rows, width * with_values),
        like.new_empty(*rows, width * with_codes, dtype=FP8),
        like.new_empty(*rows, int(with_codes), dtype=torch.float32),
    )


def linear(x: Operand, weight: Tensor, bias: Tensor | None, fp8: bool) -> Tensor:
    if isinstance(x, Quantised):
        return _Linear.apply(*x, weight, bias)
    return _Linear.apply(x, *quantise(x), weight, bias) if fp8 else F.linear(x, weight, bias)


def scaled_matmul(codes: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute (codes * scales) @ weight^T + bias, with the weight quantised to fp8 too."""
    weight_codes, weight_scales = quantise(weight)
    if not codes.is_cuda:  # emulate fp8 with the same operands: the dequantised values are exact in bf16
        x, rounded = ((c.float() * s).to(weight.dtype) for c, s in ((codes, scales), (weight_codes, weight_scales)))
        return F.linear(x, rounded, bias)
    rows = (codes.flatten(0, -2), weight_codes.T, scales.view(-1, 1), weight_scales.view(1, -1))
    return torch._scaled_mm(*rows, bias, out_dtype=weight.dtype).unflatten(0, codes.shape[:-1])


class _Linear(torch.autograd.Function):
    """An fp8 linear layer. The weight gradient stays in bf16: it sums over tokens, whose scales do not factor out."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        return scaled_matmul(codes, scales, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, upstream[0].flatten(0, -2)
        x_grad = scaled_matmul(*quantise(upstream[0]), weight.T, None)
        return x_grad, None, None, rows.T @ x.flatten(0, -2), rows.sum(0) if ctx.has_bias else None
