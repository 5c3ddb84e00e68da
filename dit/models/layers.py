"""The sublayers of a transformer block. Tokens are (batch, token, width) throughout."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from dit.kernels.linear_gelu import linear_gelu
from dit.models.config import MLP_RATIO

LayerNorm = partial(nn.LayerNorm, eps=1e-6)


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        return self.out(attend(query, key, value, self.heads))


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        return self.out(attend(self.query(x), self.key(context), self.value(context), self.heads))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, MLP_RATIO * width)
        self.down = nn.Linear(MLP_RATIO * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(linear_gelu(x, self.up.weight, self.up.bias))


class Modulation(nn.Linear):
    """Maps the condition (batch, width) to `count` vectors (batch, 1, width) that all tokens share."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__(width, count * width)

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(F.silu(condition))[:, None].split(self.in_features, dim=-1)


def modulated_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    normal = F.layer_norm(x, x.shape[-1:], eps=1e-6)
    # Not normal * (1 + scale): in bf16, 1 + scale rounds a small scale away.
    return (normal + shift).addcmul(normal, scale)
