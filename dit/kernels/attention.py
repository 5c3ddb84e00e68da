"""Attention, softmax(Q K^T / sqrt(features)) V, from (batch, head, token, features) to (batch, token, width)."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MAX_CPU_KEYS = 1024  # with more keys, the attention scores would take more memory than the other activations


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    use_matmuls = query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= _MAX_CPU_KEYS
    mixed = (_attend_by_matmuls if use_matmuls else F.scaled_dot_product_attention)(query, key, value)
    return mixed.transpose(1, 2).flatten(2)


def _attend_by_matmuls(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend with explicit matmuls. In bf16 on a CPU, they are several times faster than PyTorch's fused attention."""
    q, k, v = (x.flatten(0, 1) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5
    # Subtract the row maximum inside the matmul, before rounding: bf16 resolves a score of 40 only to 0.25.
    largest = (q.detach() @ k.detach().mT).amax(2, keepdim=True) * scale
    return (torch.baddbmm(-largest, q, k.mT, alpha=scale).softmax(2) @ v).unflatten(0, query.shape[:2])
