"""The sublayers of a transformer block. Tokens are (batch, token, width) throughout."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from dit.execution import HasExecution
from dit.kernels import query_key
from dit.kernels.activation import activated
from dit.kernels.attention import attend
from dit.kernels.fp8 import Operand, linear
from dit.kernels.query_key import by_head, queries_keys_values
from dit.models.config import MLP_RATIO

LayerNorm = partial(nn.LayerNorm, eps=1e-6)
PlainNorm = partial(nn.LayerNorm, eps=1e-6, elementwise_affine=False)
RMSNorm = partial(nn.RMSNorm, eps=1e-6)


class SelfAttention(nn.Module, HasExecution):
    def __init__(self, width: int, heads: int, *, bias: bool = True, qk_norm: bool = False) -> None:
        super().__init__()
        self.heads, self.qk_norm = heads, qk_norm
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.out = nn.Linear(width, width, bias)
        if qk_norm:
            self.query_norm, self.key_norm = (nn.RMSNorm(width // heads, query_key.EPS) for _ in range(2))

    def forward(self, x: Operand, rotation: Tensor | None = None) -> Tensor:
        return self.attend(*self.project(x, rotation))

    def project(self, x: Operand, rotation: Tensor | None) -> list[Tensor]:
        """Return the queries, keys and values, each (batch, head, token, features)."""
        gains = (self.query_norm.weight, self.key_norm.weight) if self.qk_norm else None
        qkv = linear(x, self.qkv.weight, self.qkv.bias, self.execution.fp8)
        return queries_keys_values(qkv, self.heads, gains, rotation, self.execution)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return linear(attend(query, key, value), self.out.weight, self.out.bias, self.execution.fp8)


class CrossAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        parts = (self.query(x), self.key(context), self.value(context))
        return self.out(attend(*(by_head(part, self.heads) for part in parts)))


def mlp_width(width: int, gated: bool) -> int:
    """SwiGLU has three matrices for two, so it takes two thirds of the width, to the nearest multiple of 16."""
    return 16 * max(1, round(MLP_RATIO * width / 24)) if gated else MLP_RATIO * width


class MLP(nn.Module, HasExecution):
    """`gated` makes it SwiGLU."""

    def __init__(self, width: int, gated: bool = False) -> None:
        super().__init__()
        self.gated, hidden = gated, mlp_width(width, gated)
        self.up = nn.Linear(width, (1 + gated) * hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Operand) -> Tensor:
        hidden = activated(x, self.up.weight, self.up.bias, self.gated, self.execution)
        return linear(hidden, self.down.weight, self.down.bias, self.execution.fp8)


class Modulation(nn.Linear):
    """Maps the condition, (batch, features), to `count` vectors (batch, 1, width) that all tokens share."""

    def __init__(self, width: int, count: int, features: int | None = None) -> None:
        super().__init__(features or width, count * width)
        self.width = width

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return super().forward(F.silu(condition))[:, None].split(self.width, dim=-1)
