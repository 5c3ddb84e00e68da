"""Value residual learning: v <- λ v_1 + (1 - λ) v, where v_1 is the first block's."""

import torch
from torch import Tensor, nn

from dit.kernels.fp8 import Operand
from dit.kernels.query_key import by_head
from dit.models.blocks import AdaLNZeroBlock, BlockSpec


class FirstValuesBlock(AdaLNZeroBlock):
    """It also returns its attention's values, as (batch, token, width)."""

    def forward(self, h: Tensor, condition: Tensor, rotation: Tensor | None = None) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        values = []

        def attention(x: Operand) -> Tensor:
            query, key, value = self.attention.project(x, rotation)
            values.append(value.transpose(1, 2).flatten(2).contiguous())
            return self.attention.attend(query, key, value)

        return self._sublayers(h, condition, attention), values[0]


class ValueResidualBlock(AdaLNZeroBlock):
    def __init__(self, spec: BlockSpec) -> None:
        super().__init__(spec)
        self.first_values_share = nn.Parameter(torch.full((1,), 0.5))

    def forward(self, h: Tensor, condition: Tensor, first_values: Tensor, rotation: Tensor | None = None) -> Tensor:  # type: ignore[override]
        def attention(x: Operand) -> Tensor:
            query, key, value = self.attention.project(x, rotation)
            mixed = value.lerp(by_head(first_values, self.attention.heads), self.first_values_share)
            return self.attention.attend(query, key, mixed)

        return self._sublayers(h, condition, attention)


def value_residual_blocks(spec: BlockSpec, depth: int) -> nn.ModuleList:
    return nn.ModuleList([FirstValuesBlock(spec), *(ValueResidualBlock(spec) for _ in range(1, depth))])
