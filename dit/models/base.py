"""What DiT and LangDiT share."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from dit.execution import Tunable, Tuning


class Transformer(nn.Module, Tunable):
    """It is built from its config alone."""

    config: Any
    blocks: nn.ModuleList

    @classmethod
    def from_weights(cls, config: Any, weights: dict[str, Tensor]) -> Self:
        """Adopt `weights` without first drawing random ones."""
        with torch.device("meta"):
            model = cls(config)
        model.load_state_dict({name: weight.float() for name, weight in weights.items()}, assign=True)
        return model

    def tune(self, tuning: Tuning) -> Self:
        """The blocks are compiled by whoever runs them. Here `compile` is for what lies outside them."""
        for module in self.modules():
            if isinstance(module, Tunable):
                module.tuning = tuning
        return self

    def float32_names(self) -> list[str]:
        """The parameters that low precision would harm."""
        return []

    def cast_weights(self, dtype: torch.dtype) -> Self:
        """Unlike `.to(dtype)`, this leaves those and the position and frequency tables in float32."""
        spared = self.float32_names()
        for name, parameter in self.named_parameters():
            if name not in spared:
                parameter.data = parameter.data.to(dtype)
        return self
