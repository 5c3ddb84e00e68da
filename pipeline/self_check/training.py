"""Two steps through the real engine, on the real data, against the plain model's gradients."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dit.execution import Tuning
from dit.models.base import Transformer
from infra.engine.memory import fitting_micro_batch
from infra.engine.optimizer import AdamW, ParameterGroup
from infra.engine.zero import Engine, Execution
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from pipeline.planning.execution import TunedPath
from pipeline.self_check.blame import trying
from pipeline.self_check.comparison import Reference, fastest
from pipeline.self_check.guard import Trial
from pipeline.self_check.models import trial_config, trial_model
from pipeline.settings.training import TrainSettings
from pipeline.training.subject import Course, Subject

_STEPS = range(10_000, 10_002)  # past the warm-up of LangDiT's shortcut
_MOST_MICRO_BATCHES = 2
_RATE, _EMA_DECAY = 1e-3, 0.5


@dataclass(frozen=True)
class TrainingTrial(Trial):
    subject: Subject
    settings: TrainSettings
    execution: Execution

    @property
    def work(self) -> object:
        settings = self.settings
        return self.subject.config, self.execution, settings.precision, settings.routing_share, settings.routing_blocks

    def start(self, launcher: Launcher, on_rank: Callable[[Rank], list[float]]) -> list[list[float]]:
        return launcher.run_distributed(on_rank)

    def seconds(self, paths: Sequence[TunedPath], rank: Rank) -> list[float]:
        subject, settings = replace(self.subject, config=trial_config(self.subject.config)), self.settings
        if subject.config.depth < self.subject.config.depth:
            settings = settings.model_copy(update={"routing_blocks": None})
        course, model = subject.open(settings, rank), trial_model(subject.config)
        steps = [batch.split(self.execution.micro_batch)[:_MOST_MICRO_BATCHES] for batch in course.batches(_STEPS)]
        with rank.process_group():
            references = [self._reference(model, course, step, rank) for step in steps]
            seconds = []
            for path in paths:
                with trying(path, rank):
                    seconds.append(self._try(path, model, course, steps, references, rank))
            return seconds

    def _reference(self, model: Transformer, course: Course, step: list[Any], rank: Rank) -> Reference | None:
        # In float32 the activations take twice the room, and uncompiled there are more of them.
        rows = fitting_micro_batch(self.execution.micro_batch, 4, self.execution.micro_batch)
        parts = [part for micro_batch in step for part in micro_batch.split(rows)]
        precisions = ((torch.float32, Tuning()), (self.execution.dtype, TunedPath().tuning(self.settings.precision)))
        exact, rounded = (
            _plain_gradients(copy.deepcopy(model).cast_weights(dtype).tune(tuning), course, parts, rank)
            for dtype, tuning in precisions
        )
        return Reference(exact, rounded) if rank.is_leader else None

    def _try(
        self,
        path: TunedPath,
        model: Transformer,
        course: Course,
        steps: list[list[Any]],
        references: list[Reference | None],
        rank: Rank,
    ) -> float:
        execution = replace(path.applied_to(self.execution), accumulation=len(steps[0]))
        # With both betas at zero, Adam's first moment is the gradient.
        adamw = AdamW(betas=(0.0, 0.0), ema_decay=_EMA_DECAY, apart=dict.fromkeys(course.apart, ParameterGroup()))
        model.tune(path.tuning(self.settings.precision))
        engine = Engine(model, course.loss, course.blank(execution.micro_batch), adamw, execution, rank)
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


def _plain_gradients(model: Transformer, course: Course, parts: list[Any], rank: Rank) -> dict[str, Tensor]:
    """The mean over the parts and the ranks, summed in float32."""
    weights = dict(model.to(rank.device).train().named_parameters())
    sums = {name: torch.zeros_like(weight, dtype=torch.float32) for name, weight in weights.items()}
    for part in parts:
        gradients = torch.autograd.grad(course.loss(model, part)["loss"], [*weights.values()], materialize_grads=True)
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
