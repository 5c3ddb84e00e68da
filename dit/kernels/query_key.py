"""Split the fused QKV projection into heads, and apply QK-norm and then RoPE to the queries and keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dit.execution import Execution
from dit.kernels.ops import triton_op

EPS = 1e-6


def queries_keys_values(
    qkv: Tensor, heads: int, gains: tuple[Tensor, Tensor] | None, rotation: Tensor | None, execution: Execution
) -> list[Tensor]:
    """Return three (batch, head, token, features). `rotation` is (2, [batch, 1,] token, features / 2): cos and sin."""
    if execution.kernels and (gains is not None or rotation is not None):
        return [
            x.transpose(1, 2) for x in _forward(qkv, None if gains is None else torch.stack(gains), rotation, heads)
        ]
    *pair, value = (by_head(part, heads) for part in qkv.chunk(3, dim=-1))
    if gains is not None:
        pair = [F.rms_norm(x, gain.shape, gain, EPS) for x, gain in zip(pair, gains, strict=True)]
    return [*(x if rotation is None else rotate(x, rotation) for x in pair), value]


def by_head(x: Tensor, heads: int) -> Tensor:
    """Reshape (batch, token, width) to (batch, head, token, features)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Apply RoPE in float32. Feature i is paired with feature i + features / 2, not with its neighbour."""
    (cos, sin), (first, second) = rotation, x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


@triton_op
def _forward(qkv: Tensor, gains: Tensor | None, rotation: Tensor | None, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*qkv.shape[:2], heads, qkv.shape[2] // (3 * heads))
    return qkv.new_empty(shape), qkv.new_empty(shape), qkv.new_empty(shape)


@triton_op
def _backward(
    query_grad: Tensor,
    key_grad: Tensor,
    value_grad: Tensor,
    qkv: Tensor,
    gains: Tensor | None,
    rotation: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return qkv.new_empty(qkv.shape), qkv.new_empty(2, query_grad.shape[-1], dtype=torch.float32)


def _input_grads(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    qkv_grad, gains_grad = _backward(*grads, *ctx.saved_tensors)
    return qkv_grad, None if ctx.saved_tensors[1] is None else gains_grad, None, None


_forward.register_autograd(_input_grads, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:3]))
