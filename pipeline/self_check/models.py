"""The model that a trial computes with, in place of the real one."""

from dataclasses import replace
from typing import Any

import torch

from dit.models.config import DiTConfig
from dit.training import TrainSpec

_MOST_BLOCKS = 8


def trial_spec(spec: TrainSpec) -> TrainSpec:
    """Our blocks are alike, so a few stand for all. Dropout's masks would differ between paths."""
    config = spec.config
    names_blocks = isinstance(config, DiTConfig) and (config.sprint or config.teacher_width)
    depth = (
        config.depth if config.components or spec.auxiliary_losses or names_blocks else min(config.depth, _MOST_BLOCKS)
    )
    return replace(spec, config=config.model_copy(update={"depth": depth, "dropout": 0.0}))


def trial_model(spec: TrainSpec) -> Any:
    """It is the same on every rank. A new model's gates and head are zero, which would hide its blocks' faults."""
    torch.manual_seed(0)
    model = trial_spec(spec).build()
    for name, weight in model.named_parameters():
        if not weight.any() and name not in model.float32_names():
            weight.data.normal_(std=0.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2)
    return model
