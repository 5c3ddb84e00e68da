"""The ops between two sublayers: h' = h + gate * branch, then norm(h') * (1 + scale) + shift."""

from typing import Any

import torch
from torch import Tensor, nn

from dit.execution import Execution
from dit.kernels.fp8 import Operand, Quantised, empty_operand
from dit.kernels.ops import triton_op


def modulate(normal: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    # Avoid normal * (1 + scale): in bf16, 1 + scale rounds a small scale to zero.
    return (normal + shift).addcmul(normal, scale)


def residual_norm(
    h: Tensor,
    norm: nn.Module,
    shift: Tensor,
    scale: Tensor,
    execution: Execution,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
) -> tuple[Tensor, Operand]:
    """`norm` is a LayerNorm without a bias, or an RMSNorm. `shift`, `scale` and `gate` are (batch, 1, width)."""
    if not execution.kernels:
        h = h if branch is None or gate is None else h + gate * branch
        return h, modulate(norm(h), shift, scale)
    with_values, centred = torch.is_grad_enabled() or not execution.fp8, isinstance(norm, nn.LayerNorm)
    total, *normed = _forward(h, branch, gate, norm.weight, shift, scale, norm.eps, centred, with_values, execution.fp8)
    return h if branch is None else total, Quantised(*normed) if execution.fp8 else normed[0]


@triton_op
def _forward(
    h: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    gain: Tensor | None,
    shift: Tensor,
    scale: Tensor,
    eps: float,
    centred: bool,
    with_values: bool,
    with_codes: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return h.new_empty(0 if branch is None else h.shape), *empty_operand(h, h.shape[-1], with_values, with_codes)


@triton_op
def _backward(
    total_grad: Tensor,
    grad: Tensor,
    total: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    gain: Tensor | None,
    scale: Tensor,
    eps: float,
    centred: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of h and `branch`, and stacked in float32 those of shift, gain * (1 + scale) and gate."""
    sums = total.new_empty(3, *scale.shape, dtype=torch.float32)
    return total.new_empty(total.shape), total.new_empty(0 if branch is None else total.shape), sums


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    h, branch, gate, gain, _, scale, ctx.eps, ctx.centred, *_ = inputs
    ctx.save_for_backward(h if branch is None else output[0], branch, gate, gain, scale)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _input_grads(ctx: Any, total_grad: Tensor | None, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    total, branch, _, gain, scale = ctx.saved_tensors
    total_grad = total.new_zeros(0 if branch is None else total.shape) if total_grad is None else total_grad
    h_grad, branch_grad, sums = _backward(total_grad, grad, *ctx.saved_tensors, ctx.eps, ctx.centred)
    shift_grad, factor_grad, gate_grad = sums
    gain_grad = None if gain is None else (factor_grad * (1 + scale.float())).sum((0, 1))
    of_branch = (None, None) if branch is None else (branch_grad, gate_grad)
    return h_grad, *of_branch, gain_grad, shift_grad, factor_grad * (1 if gain is None else gain), *[None] * 4


_forward.register_autograd(_input_grads, setup_context=_setup_context)
