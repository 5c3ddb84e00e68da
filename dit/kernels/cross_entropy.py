"""The mean cross-entropy of the logits x M^T + b, computed in chunks so that the full logits are never in memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


class ChunkedCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass. That takes three matmuls; recomputing logits takes four."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor, tokens: Tensor, columns: int, chunk: int, kernel: Callable
    ) -> tuple[Tensor, Tensor]:
        matrix_grad = matrix.new_zeros(len(matrix), columns, dtype=torch.float32)
        bias_grad = torch.zeros_like(bias, dtype=torch.float32)
        surprisals, x_grads = [], []
        for rows, targets in zip(x.split(chunk), tokens.split(chunk), strict=True):
            grad, surprisal = kernel(F.linear(rows, matrix, bias), targets)
            surprisals.append(surprisal)
            x_grads.append(grad @ matrix)
            matrix_grad += grad.T @ rows[:, :columns]
            bias_grad += grad.sum(0)
        ctx.save_for_backward(torch.cat(x_grads), matrix_grad, bias_grad)
        ctx.mark_non_differentiable(surprisal := torch.cat(surprisals))
        return surprisal.mean(), surprisal

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, matrix_grad, bias_grad = ctx.saved_tensors
        scale, untrained = upstream[0] / len(x_grad), x_grad.shape[1] - matrix_grad.shape[1]
        grads = [(grad.float() * scale).to(x_grad.dtype) for grad in (x_grad, matrix_grad, bias_grad)]
        return grads[0], F.pad(grads[1], (0, untrained)), grads[2], None, None, None, None
