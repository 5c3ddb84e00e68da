"""The mean cross-entropy of logits x M^T + b, which are never held whole."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class ChunkedCrossEntropy(torch.autograd.Function):
    """It takes each chunk's gradients while its logits are there: three products, where making them again is four."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor, tokens: Tensor, columns: int, chunk: int, kernel: Callable
    ) -> tuple[Tensor, Tensor]:
        matrix_slope = matrix.new_zeros(len(matrix), columns, dtype=torch.float32)
        bias_slope = torch.zeros_like(bias, dtype=torch.float32)
        surprisals, x_slopes = [], []
        for rows, targets in zip(x.split(chunk), tokens.split(chunk), strict=True):
            slope, surprisal = kernel(F.linear(rows, matrix, bias), targets)
            surprisals.append(surprisal)
            x_slopes.append(slope @ matrix)
            matrix_slope += slope.T @ rows[:, :columns]
            bias_slope += slope.sum(0)
        ctx.save_for_backward(torch.cat(x_slopes), matrix_slope, bias_slope)
        ctx.mark_non_differentiable(surprisal := torch.cat(surprisals))
        return surprisal.mean(), surprisal

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x_slope, matrix_slope, bias_slope = ctx.saved_tensors
        scale, untrained = upstream[0] / len(x_slope), x_slope.shape[1] - matrix_slope.shape[1]
        slopes = [(slope.float() * scale).to(x_slope.dtype) for slope in (x_slope, matrix_slope, bias_slope)]
        return slopes[0], F.pad(slopes[1], (0, untrained)), slopes[2], None, None, None, None
