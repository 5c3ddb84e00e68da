"""The sublayers of a transformer block. Tokens are (batch, token, width) throughout."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.kernels.linear_gelu import linear_gelu
from dit.models.config import MLP_RATIO

LayerNorm = partial(nn.LayerNorm, eps=1e-6)
PlainNorm = partial(nn.LayerNorm, eps=1e-6, elementwise_affine=False)
RMSNorm = partial(nn.RMSNorm, eps=1e-6)


def by_head(x: Tensor, heads: int) -> Tensor:
    """To (batch, head, token, features)."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotary positions, in float32. A feature's partner is half a head away, and not its neighbour."""
    (cos, sin), (first, second) = rotation, x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, *, bias: bool = True, qk_norm: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)
        self.query_norm, self.key_norm = (RMSNorm(width // heads) if qk_norm else nn.Identity() for _ in range(2))

    def forward(self, x: Tensor, rotation: Tensor | None = None) -> Tensor:
        query, key, value = (by_head(part, self.heads) for part in self.qkv(x).chunk(3, dim=-1))
        query, key = self.query_norm(query), self.key_norm(key)
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        return self.out(attend(query, key, value))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        parts = (self.query(x), self.key(context), self.value(context))
        return self.out(attend(*(by_head(part, self.heads) for part in parts)))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, MLP_RATIO * width)
        self.down = nn.Linear(MLP_RATIO * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(linear_gelu(x, self.up.weight, self.up.bias))


class Modulation(nn.Linear):
    """Maps the condition, (batch, features), to `count` vectors (batch, 1, width) that all tokens share."""

    def __init__(self, width: int, count: int, features: int | None = None) -> None:
        super().__init__(features or width, count * width)
        self.width = width

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(F.silu(condition))[:, None].split(self.width, dim=-1)


def modulate(normal: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    # Not normal * (1 + scale): in bf16, 1 + scale rounds a small scale away.
    return (normal + shift).addcmul(normal, scale)
