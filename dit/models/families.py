"""From a config to its network."""

from torch import Tensor

from dit.models.config import DiTConfig
from dit.models.dit import DiT
from dit.models.langdit import LangDiT
from dit.models.langdit_config import LangDiTConfig


def build(config: DiTConfig | LangDiTConfig, weights: dict[str, Tensor] | None = None) -> DiT | LangDiT:
    if weights is not None:
        return (DiT if isinstance(config, DiTConfig) else LangDiT).from_weights(config, weights)
    return DiT(config) if isinstance(config, DiTConfig) else LangDiT(config)
