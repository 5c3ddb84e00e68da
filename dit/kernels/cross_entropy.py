"""The mean cross-entropy of the logits x M^T + b, computed in chunks so that the full logits are never in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dit.kernels.fusion import fused, fusing, is_fusing


class ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass. That takes three matmuls; recomputing logits takes four.

    `matrix` and `bias` are constants, padded and joined from `sources`: the head's bias and weights, and a codebook if
    that is trained. The gradients go straight to those, so that they can leave for other ranks before the blocks' do.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrix: Tensor,
        bias: Tensor,
        tokens: Tensor,
        chunk: int,
        kernel: Callable,
        *sources: Tensor,
    ) -> tuple[Tensor, Tensor]:
        ctx.size, ctx.widths = len(sources[0]), [source.shape[1] for source in sources[1:]]
        columns = sum(ctx.widths)
        matrix_grad = matrix.new_zeros(len(matrix), columns, dtype=torch.float32)
        bias_grad = torch.zeros_like(bias, dtype=torch.float32)
        chunks = zip(x.split(chunk), tokens.split(chunk), strict=True)
        results = [_add_chunk(kernel, rows, targets, matrix, bias, matrix_grad, bias_grad) for rows, targets in chunks]
        surprisal, x_grad = map(torch.cat, zip(*results, strict=True))
        ctx.save_for_backward(x_grad, matrix_grad, bias_grad)
        ctx.mark_non_differentiable(surprisal)
        ctx.is_fused = is_fusing()  # On a GPU, the backward pass has a thread of its own.
        return surprisal.mean(), surprisal

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, matrix_grad, bias_grad = ctx.saved_tensors
        with fusing(ctx.is_fused):
            x_grad, *source_grads = _scaled(upstream[0], x_grad, matrix_grad, bias_grad, ctx.size, ctx.widths)
        return x_grad, None, None, None, None, None, *source_grads


@fused
def _add_chunk(
    kernel: Callable,
    rows: Tensor,
    targets: Tensor,
    matrix: Tensor,
    bias: Tensor,
    matrix_grad: Tensor,
    bias_grad: Tensor,
) -> tuple[Tensor, Tensor]:
    grad, surprisal = kernel(F.linear(rows, matrix, bias), targets)
    matrix_grad += grad.T @ rows[:, : matrix_grad.shape[1]]
    bias_grad += grad.sum(0)
    return surprisal, grad @ matrix


@fused
def _scaled(
    upstream: Tensor, x_grad: Tensor, matrix_grad: Tensor, bias_grad: Tensor, size: int, widths: list[int]
) -> list[Tensor]:
    scale, grads = upstream / len(x_grad), (x_grad, bias_grad[:size], *matrix_grad[:size].split(widths, dim=1))
    return [(grad.float() * scale).to(x_grad.dtype) for grad in grads]
