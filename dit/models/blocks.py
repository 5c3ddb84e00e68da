"""The paper's four ways to condition a transformer block (its Figure 3). Each is called as block(tokens, condition)."""

from torch import Tensor, nn

from dit.models.config import Conditioning
from dit.models.layers import MLP, CrossAttention, LayerNorm, Modulation, SelfAttention, modulated_norm


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads)
        self.mlp = MLP(width)
        self.dropout = nn.Dropout(dropout)


class AdaLNZeroBlock(Block):
    """The condition shifts and scales each sublayer's input, and gates its output."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.modulation = Modulation(width, 6)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition)
        h = h + gate1 * self.dropout(self.attention(modulated_norm(h, shift1, scale1)))
        return h + gate2 * self.dropout(self.mlp(modulated_norm(h, shift2, scale2)))


class AdaLNBlock(Block):
    """The condition shifts and scales each sublayer's input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__(width, heads, dropout)
        self.modulation = Modulation(width, 4)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, shift2, scale2 = self.modulation(condition)
        h = h + self.dropout(self.attention(modulated_norm(h, shift1, scale1)))
        return h + self.dropout(self.mlp(modulated_norm(h, shift2, scale2)))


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


BLOCKS: dict[Conditioning, type[Block]] = {
    "adaln-zero": AdaLNZeroBlock,
    "adaln": AdaLNBlock,
    "cross-attention": CrossAttentionBlock,
    "in-context": InContextBlock,
}
