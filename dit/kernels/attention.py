"""softmax(Q K^T / sqrt(features)) V, of (batch, head, token, features), as (batch, token, width)."""

import torch
from torch import Tensor
from torch.nn import functional as F

_MOST_KEYS_ON_A_CPU = 1024  # beyond, the scores would outweigh the other activations


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    by_products = query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= _MOST_KEYS_ON_A_CPU
    mixed = (_by_products if by_products else F.scaled_dot_product_attention)(query, key, value)
    return mixed.transpose(1, 2).flatten(2)


def _by_products(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """PyTorch's fused attention for CPUs is several times slower than its bf16 matrix products."""
    q, k, v = (x.flatten(0, 1) for x in (query, key, value))
    scale = q.shape[-1] ** -0.5
    # The maximum leaves inside the product, before it is rounded. bf16 would hold a score of 40 only to 0.25.
    largest = (q.detach() @ k.detach().mT).amax(2, keepdim=True) * scale
    return (torch.baddbmm(-largest, q, k.mT, alpha=scale).softmax(2) @ v).unflatten(0, query.shape[:2])
