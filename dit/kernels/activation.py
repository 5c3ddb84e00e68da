"""The first half of an MLP: GELU(x W^T + b), or SwiGLU, where SiLU of one half of x W^T + b gates the other."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dit.execution import Execution
from dit.kernels.fp8 import Operand, Quantised, empty_operand, linear
from dit.kernels.ops import triton_op


def activated(x: Operand, weight: Tensor, bias: Tensor, gated: bool, execution: Execution) -> Operand:
    with_gradients = torch.is_grad_enabled()
    if not execution.kernels:
        return plain(linear(x, weight, bias, execution.fp8), gated)
    if weight.is_cuda and weight.dtype == torch.bfloat16 and not (with_gradients or gated or execution.fp8):
        return linear_gelu_fused(x, weight, bias)
    hidden = _forward(
        linear(x, weight, None, execution.fp8), bias, gated, with_gradients or not execution.fp8, execution.fp8
    )
    return Quantised(*hidden) if execution.fp8 else hidden[0]


def plain(u: Tensor, gated: bool) -> Tensor:
    if not gated:
        return F.gelu(u, approximate="tanh")
    gate, value = u.chunk(2, dim=-1)
    return F.silu(gate) * value


def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return plain(F.linear(x, weight, bias), gated=False)


# This is a custom op because torch.compile would otherwise split the matmul from the activation again.
linear_gelu_fused = torch.library.custom_op("dit::linear_gelu", _linear_gelu, mutates_args=())
linear_gelu_fused.register_fake(_linear_gelu)


@linear_gelu_fused.register_kernel("cuda")
def _cublas_epilogue(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # PyTorch has no public API for the GELU epilogue, so it is treated as a kernel and self-checked before use. On CUDA
    # this call computes the tanh approximation of GELU. On the CPU it would compute the erf form.
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])


@triton_op
def _forward(
    u: Tensor, bias: Tensor, gated: bool, with_values: bool, with_codes: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return empty_operand(u, u.shape[-1] // (1 + gated), with_values, with_codes)


@triton_op
def _backward(grad: Tensor, u: Tensor, bias: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), bias.new_empty(bias.shape)


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.gated = inputs[2]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _input_grads(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, ctx.gated), None, None, None


_forward.register_autograd(_input_grads, setup_context=_setup_context)
