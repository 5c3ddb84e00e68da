"""Two steps through the real engine, on the real data, against the plain model's gradients."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dit.batch import Batch
from dit.execution import Execution
from dit.training import TrainSpec, blank_batch, parameter_groups, training_loss
from infra.engine.memory import fitting_micro_batch
from infra.engine.optimizer import AdamW, ParameterGroup
from infra.engine.zero import Engine
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from pipeline.self_check.blame import trying
from pipeline.self_check.comparison import Reference, fastest
from pipeline.self_check.guard import Trial
from pipeline.self_check.models import trial_model
from pipeline.settings.training import TrainSettings
from pipeline.tasks.base import Dataset

_STEPS = range(10_000, 10_002)  # past the warm-up of LangDiT's shortcut
_MOST_MICRO_BATCHES = 2
_RATE, _EMA_DECAY = 1e-3, 0.5


@dataclass(frozen=True)
class TrainingTrial(Trial):
    spec: TrainSpec
    dataset: Dataset
    settings: TrainSettings

    @property
    def work(self) -> object:
        shaping = {"routing_share", "routing_blocks", "teacher", "alignment_depths"}
        return self.spec.config, self.spec.auxiliary_losses, self.settings.model_dump(include=shaping)

    def start(self, launcher: Launcher, on_rank: Callable[[Rank], list[float]]) -> list[list[float]]:
        return launcher.run_distributed(on_rank)

    def seconds(self, paths: Sequence[Execution], rank: Rank) -> list[float]:
        model, settings = trial_model(self.spec), self.settings
        if model.config.depth < self.spec.config.depth:
            settings = settings.model_copy(update={"routing_blocks": None})
        loss = partial(training_loss, routing=settings.routing_at(0, model.config))
        with self.dataset.batches(rank, _STEPS) as batches:
            shortened = [batch.split(_MOST_MICRO_BATCHES * paths[0].micro_batch)[0] for batch in batches]

        def steps(path: Execution) -> list[list[Batch]]:
            """A teacher is compiled too, and a fault in it shows in the gradients."""
            return [batch.split(path.micro_batch) for batch in map(self.dataset.teacher(rank, path), shortened)]

        with rank.process_group():
            plain = paths[0].plain()
            references = [self._reference(plain, model, loss, step, rank) for step in steps(plain)]
            seconds = []
            for path in paths:
                with trying(path, rank):
                    seconds.append(self._try(path, model, loss, steps(path), references, rank))
            return seconds

    def _reference(
        self, plain: Execution, model: Any, loss: Callable, step: list[Batch], rank: Rank
    ) -> Reference | None:
        # In float32 the activations take twice the room, and uncompiled there are more of them.
        shrinkage = 4 * (model.config.depth if plain.activation_checkpointing else 1)
        rows = fitting_micro_batch(plain.micro_batch, shrinkage, plain.micro_batch)
        parts, spared = [part for micro_batch in step for part in micro_batch.split(rows)], parameter_groups(model)
        exact, rounded = (
            _plain_gradients(copy.deepcopy(model).cast_weights(x.dtype, spared).set_execution(x), loss, parts, rank)
            for x in (Execution(), plain)
        )
        return Reference(exact, rounded) if rank.is_leader else None

    def _try(
        self, path: Execution, model: Any, loss: Callable, steps: list[list[Batch]], references: list, rank: Rank
    ) -> float:
        # With both betas at zero, Adam's first moment is the gradient.
        groups = dict.fromkeys(parameter_groups(model), ParameterGroup())
        adamw = AdamW(betas=(0.0, 0.0), ema_decay=_EMA_DECAY, groups=groups)
        blank = blank_batch(model, path.micro_batch, self.settings.global_batch).to(rank.device)
        engine = Engine(model.set_execution(path), loss, blank, adamw, replace(path, accumulation=len(steps[0])), rank)
        for name, rate, step, reference in zip(("first", "second"), (0.0, _RATE), steps, references, strict=True):
            engine.step(step, rate)
            parts = engine.gather(["exp_avg", "raw", "ema"] if rate else ["exp_avg"]).parts
            if reference:
                reference.check(parts["exp_avg"], f"the {name} step's gradient of {{}}")
        if rank.is_leader:
            _check_update(dict(model.named_parameters()), parts, adamw)
        seconds = fastest(lambda: engine.step(steps[0], 0.0), rank.device)
        engine.close()
        return seconds


def _plain_gradients(model: Any, loss: Callable, parts: list[Batch], rank: Rank) -> dict[str, Tensor]:
    """Return the mean over the parts and the ranks, summed in float32."""
    weights = {name: x for name, x in model.to(rank.device).train().named_parameters() if x.requires_grad}
    sums = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in weights.items()}
    for part in parts:
        gradients = torch.autograd.grad(loss(model, part)["loss"], [*weights.values()], materialize_grads=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            total += gradient
    for total in sums.values():
        dist.all_reduce(total)
    return {name: (total / (len(parts) * rank.count)).cpu() for name, total in sums.items() if rank.is_leader}


def _check_update(before: dict[str, Any], after: Any, adamw: AdamW) -> None:
    """The optimizer is compiled too. With no momentum, a weight moves by the rate against its gradient's sign."""
    expected = {name: -_RATE * g / (g.abs() + adamw.epsilon) for name, g in after["exp_avg"].items()}
    reference = Reference(expected, expected)
    for part, share, what in (("raw", 1, "the update of {}"), ("ema", 1 / (1 + _EMA_DECAY), "the EMA's update of {}")):
        reference.check({name: (after[part][name] - before[name].detach()) / share for name in expected}, what)
