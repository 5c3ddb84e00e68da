"""The DiT paper's four ways to condition a block (its Figure 3). LangDiT uses the first."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from dit.components import Component
from dit.execution import HasExecution
from dit.kernels.fp8 import Operand
from dit.kernels.residual_norm import modulate, residual_norm
from dit.models.layers import MLP, CrossAttention, LayerNorm, Modulation, PlainNorm, SelfAttention


class BlockSpec(NamedTuple):
    """What a network asks of one of its blocks. The defaults are DiT's."""

    width: int
    heads: int
    dropout: float = 0.0
    norm: Callable[[int], nn.Module] = PlainNorm
    condition_width: int | None = None
    attention_bias: bool = True
    qk_norm: bool = False
    swiglu: bool = False
    index: int = 0  # type: ignore[assignment]
    depth: int = 1


class Block(Component, HasExecution, nn.Module):
    """It is called as block(tokens, condition), or with rotary positions as block(tokens, condition, rotation)."""

    kind = "block"

    def __init__(self, spec: BlockSpec, settings: Any = None) -> None:
        super().__init__()
        self.settings = settings or self.Settings()

    def init_weights(self) -> None:
        """Set initial weights. The network calls this after it has initialised all layers in its own way."""


class TransformerBlock(Block):
    def __init__(self, spec: BlockSpec, settings: Any = None) -> None:
        super().__init__(spec, settings)
        self.attention = SelfAttention(spec.width, spec.heads, bias=spec.attention_bias, qk_norm=spec.qk_norm)
        self.mlp: nn.Module = MLP(spec.width, gated=spec.swiglu)
        self.dropout = nn.Dropout(spec.dropout)


class AdaLNZeroBlock(TransformerBlock, name="adaln-zero"):
    """The condition shifts and scales each sublayer's input, and gates its output."""

    def __init__(self, spec: BlockSpec, settings: Any = None) -> None:
        super().__init__(spec, settings)
        self.modulation = Modulation(spec.width, 6, spec.condition_width)
        self.attention_norm, self.mlp_norm = spec.norm(spec.width), spec.norm(spec.width)

    def init_weights(self) -> None:
        """With closed gates, the block starts as the identity."""
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def forward(self, h: Tensor, condition: Tensor, rotation: Tensor | None = None) -> Tensor:
        return self._sublayers(h, condition, lambda x: self.attention(x, rotation))

    def _sublayers(self, h: Tensor, condition: Tensor, attention: Callable[[Operand], Tensor]) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition)
        h, x = residual_norm(h, self.attention_norm, shift1, scale1, self.execution)
        attended = self.dropout(attention(x))
        h, x = residual_norm(h, self.mlp_norm, shift2, scale2, self.execution, attended, gate1)
        return h + gate2 * self.dropout(self.mlp(x))


class AdaLNBlock(TransformerBlock, name="adaln"):
    """The condition shifts and scales each sublayer's input."""

    def __init__(self, spec: BlockSpec, settings: Any = None) -> None:
        super().__init__(spec, settings)
        self.modulation = Modulation(spec.width, 4)
        self.norm = PlainNorm(spec.width)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, shift2, scale2 = self.modulation(condition)
        h = h + self.dropout(self.attention(modulate(self.norm(h), shift1, scale1)))
        return h + self.dropout(self.mlp(modulate(self.norm(h), shift2, scale2)))


class CrossAttentionBlock(TransformerBlock, name="cross-attention"):
    """The tokens attend to the condition, which is a sequence of two: the timestep and the class."""

    def __init__(self, spec: BlockSpec, settings: Any = None) -> None:
        super().__init__(spec, settings)
        self.cross = CrossAttention(spec.width, spec.heads)
        self.attention_norm, self.cross_norm, self.mlp_norm = (LayerNorm(spec.width) for _ in range(3))

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        h = h + self.dropout(self.attention(self.attention_norm(h)))
        h = h + self.dropout(self.cross(self.cross_norm(h), condition))
        return h + self.dropout(self.mlp(self.mlp_norm(h)))


class InContextBlock(TransformerBlock, name="in-context"):
    """A plain pre-norm block: the condition is already among the tokens."""

    def __init__(self, spec: BlockSpec, settings: Any = None) -> None:
        super().__init__(spec, settings)
        self.attention_norm, self.mlp_norm = LayerNorm(spec.width), LayerNorm(spec.width)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        h = h + self.dropout(self.attention(self.attention_norm(h)))
        return h + self.dropout(self.mlp(self.mlp_norm(h)))
