"""The model that a trial computes with, in place of the real one."""

import torch

from dit.models.dit import DiT
from dit.models.families import build
from dit.models.langdit import LangDiT
from pipeline.planning.costs import Config

_MOST_BLOCKS = 8


def trial_config(config: Config) -> Config:
    """The blocks share their compiled code, so a few stand for all. Dropout's masks would differ between paths."""
    return config.model_copy(update={"depth": min(config.depth, _MOST_BLOCKS), "dropout": 0.0})


def trial_model(config: Config) -> DiT | LangDiT:
    """The same on every rank. A new model's gates and head are zero, which would hide every fault of its blocks."""
    torch.manual_seed(0)
    model = build(trial_config(config))
    for name, weight in model.named_parameters():
        if not weight.any() and name not in model.float32_names():
            weight.data.normal_(std=0.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2)
    return model
