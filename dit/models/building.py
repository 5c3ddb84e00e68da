"""Builds the network that a config describes."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from dit.components import create, find
from dit.errors import ComponentError
from dit.models.base import Transformer
from dit.models.config import ModelConfig
from dit.objectives.base import objective_of


def build(config: ModelConfig, weights: Mapping[str, Tensor] | None = None) -> Any:
    """With `weights`, adopt those that are the network's. A checkpoint holds its losses' as well."""
    usual = find(Transformer, objective_of(config).network, config.components)
    network = find(Transformer, config.network, config.components) if config.network else usual
    if not issubclass(network, usual):
        raise ComponentError(f"The network `{config.network}` must be a subclass of {usual.__name__}.")
    # `meta` spares drawing random weights, but would leave an extension's own tables without values.
    with torch.device("meta") if weights and not config.components else nullcontext():
        model = create(network, config.components, config)
    if weights:
        own = {name: x for name, x in weights.items() if not name.startswith(("objective.", "auxiliary_losses."))}
        model.load_state_dict({name: x.float() if x.is_floating_point() else x for name, x in own.items()}, assign=True)
    return model
