"""The DiT paper's four ways to condition a block (its Figure 3). LangDiT uses the first, in a style of its own."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from dit.execution import Tunable
from dit.kernels.residual_norm import modulate, residual_norm
from dit.models.config import Conditioning
from dit.models.layers import MLP, CrossAttention, LayerNorm, Modulation, PlainNorm, SelfAttention


class Style(NamedTuple):
    """The defaults are DiT's."""

    norm: Callable[[int], nn.Module] = PlainNorm
    condition_width: int | None = None
    attention_bias: bool = True
    qk_norm: bool = False
    swiglu: bool = False


class Block(nn.Module):
    """It is called as block(tokens, condition)."""

    def __init__(self, width: int, heads: int, dropout: float, style: Style = Style()) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads, bias=style.attention_bias, qk_norm=style.qk_norm)
        self.mlp = MLP(width, gated=style.swiglu)
        self.dropout = nn.Dropout(dropout)


class AdaLNZeroBlock(Block, Tunable):
    """The condition shifts and scales each sublayer's input, and gates its output."""

    def __init__(self, width: int, heads: int, dropout: float, style: Style = Style()) -> None:
        super().__init__(width, heads, dropout, style)
        self.modulation = Modulation(width, 6, style.condition_width)
        self.attention_norm, self.mlp_norm = style.norm(width), style.norm(width)

    def forward(self, h: Tensor, condition: Tensor, rotation: Tensor | None = None) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition)
        h, x = residual_norm(h, self.attention_norm, shift1, scale1, self.tuning)
        attended = self.dropout(self.attention(x, rotation))
        h, x = residual_norm(h, self.mlp_norm, shift2, scale2, self.tuning, attended, gate1)
        return h + gate2 * self.dropout(self.mlp(x))


class AdaLNBlock(Block):
    """The condition shifts and scales each sublayer's input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.modulation = Modulation(width, 4)
        self.norm = PlainNorm(width)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, shift2, scale2 = self.modulation(condition)
        h = h + self.dropout(self.attention(modulate(self.norm(h), shift1, scale1)))
        return h + self.dropout(self.mlp(modulate(self.norm(h), shift2, scale2)))


class CrossAttentionBlock(Block):
    """The tokens attend to the condition, which is a sequence of two: the timestep and the class."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.cross = CrossAttention(width, heads)
        self.attention_norm, self.cross_norm, self.mlp_norm = (LayerNorm(width) for _ in range(3))

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        h = h + self.dropout(self.attention(self.attention_norm(h)))
        h = h + self.dropout(self.cross(self.cross_norm(h), condition))
        return h + self.dropout(self.mlp(self.mlp_norm(h)))


class InContextBlock(Block):
    """A plain pre-norm block: the condition is already among the tokens."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.attention_norm, self.mlp_norm = LayerNorm(width), LayerNorm(width)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        h = h + self.dropout(self.attention(self.attention_norm(h)))
        return h + self.dropout(self.mlp(self.mlp_norm(h)))


BLOCKS: dict[Conditioning, Callable[..., Block]] = {
    "adaln-zero": AdaLNZeroBlock,
    "adaln": AdaLNBlock,
    "cross-attention": CrossAttentionBlock,
    "in-context": InContextBlock,
}
