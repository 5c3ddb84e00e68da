"""What a run trains: a network with its objective and auxiliary losses, as one module."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dit.batch import Batch
from dit.components import Choice, Extension, create, find
from dit.errors import ComponentError
from dit.kernels.fusion import fusing
from dit.models.building import build
from dit.models.config import DiTConfig, ModelConfig, Routing
from dit.objectives.base import AuxiliaryLoss, GroupOptions, Loss, Terms, objective_of
from dit.objectives.teaching.alignment import Alignment
from dit.objectives.teaching.class_token import ClassTokenLoss

_RESERVED = {"step", "applied", "grad_norm", "learning_rate", "validation_loss", "ranks"}


@dataclass(frozen=True)
class TrainSpec:
    config: ModelConfig
    shared_settings: Mapping[str, Any] = field(default_factory=dict)
    """Our losses take their settings from among these."""
    auxiliary_losses: Mapping[str, Choice] = field(default_factory=dict)
    extensions: tuple[Extension, ...] = ()
    """The files of all these components, which travel to the ranks in here."""

    def build(self, weights: Mapping[str, Tensor] | None = None) -> Any:
        """The losses become submodules of the network, whose own parameters so keep their names in a checkpoint."""
        config, choices = self.config, self.auxiliary_losses
        model = build(config, weights)
        with torch.device("cpu"):  # Even beside a network on `meta`, a loss may compute tables or load a teacher.
            model.objective = create(objective_of(config), config.components, config, shared=self.shared_settings)
            losses = self._teachers_losses()
            if taken := losses.keys() & choices.keys():
                raise ComponentError(f"With a teacher, the name `{min(taken)}` is taken. Give your loss another.")
            for name in choices:
                losses[name] = create(find(AuxiliaryLoss, name, choices), choices, config, shared=self.shared_settings)
        model.auxiliary_losses = nn.ModuleDict(losses)
        if weights:
            model.load_state_dict(weights)
        elif not next(model.parameters()).is_meta:
            model.objective.init_weights(model)
        return model

    def _teachers_losses(self) -> dict[str, AuxiliaryLoss]:
        config, losses = self.config, dict[str, AuxiliaryLoss]()
        if isinstance(config, DiTConfig) and config.teacher_width:
            alignment, token = (kind.Settings.among(self.shared_settings) for kind in (Alignment, ClassTokenLoss))
            losses |= {"class_token": ClassTokenLoss(config, token)} if config.class_token else {}
            losses |= {"alignment": Alignment(config, alignment)} if alignment.alignment_weight else {}
        return losses


def losses_of(model: Any) -> list[Loss]:
    return [model.objective, *model.auxiliary_losses.values()]


def training_loss(model: Any, batch: Batch, routing: Routing | None = None) -> Terms:
    with fusing(model.execution.compile):
        return _checked(_terms(model, batch, routing))


def _terms(model: Any, batch: Batch, routing: Routing | None) -> Terms:
    options, loss = model.training_options(batch.random, routing), model.objective
    if "route" in options:
        batch = replace(batch, tensors=batch.tensors | {"kept": options["route"].kept})
    for auxiliary in model.auxiliary_losses.values():
        loss = partial(auxiliary, loss)
    with model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | options), with_kwargs=True):
        return loss(model, batch)


def _checked(terms: Terms) -> Terms:
    if not isinstance(terms, dict) or "loss" not in terms or any(getattr(x, "ndim", 1) for x in terms.values()):
        raise ComponentError('A loss must return a dict of scalar tensors, with "loss" among them.')
    if taken := terms.keys() & _RESERVED:
        raise ComponentError(f"The log has a `{min(taken)}` of its own. Give the loss's term another name.")
    return terms


def parameter_groups(model: Any) -> dict[str, GroupOptions]:
    """By name, return the parameters that stay float32, each with its options."""
    names = {weight: name for name, weight in model.named_parameters()}
    groups = {names[x]: options for loss in losses_of(model) for x, options in loss.parameter_groups(model).items()}
    if inside := [name for name in groups if name.startswith("blocks.")]:
        raise ComponentError(f"{inside[0]} is inside a block, so it cannot be in a parameter group.")
    return {name: GroupOptions() for name in model.float32_names()} | groups


def blank_batch(model: Any, rows: int, global_batch: int) -> Batch:
    return Batch.of(model.blank_data(rows), 0, 0, global_batch)
