"""The training loop, as one rank runs it."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dit.batch import Batch
from dit.execution import Execution
from dit.kernels.fusion import fusing
from dit.objectives.base import Terms
from dit.randomness import derive_seed
from dit.training import TrainSpec, blank_batch, losses_of, parameter_groups, training_loss
from dit.weights import posthoc
from dit.weights.native import Description
from infra.background import BackgroundWorker
from infra.compiled import CompiledCode
from infra.devices import matmul_flops
from infra.engine.optimizer import AdamW, ParameterGroup
from infra.engine.zero import Engine, State
from infra.errors import Stopped
from infra.launch import stop
from infra.launch.rank import Rank
from infra.launch.vote import Vote
from infra.storage.files import Location
from infra.storage.lease import Lease
from infra.telemetry import gauges
from infra.telemetry.metrics import MetricsLog
from infra.telemetry.terminal import say
from infra.telemetry.wandb import Mirror
from pipeline.folders.manifests import Stored
from pipeline.folders.output import run_name
from pipeline.identity import format_1
from pipeline.planning.costs import Cost
from pipeline.results.gauges import ScoreGauges
from pipeline.settings.site import compiled_folder
from pipeline.settings.training import TrainSettings
from pipeline.tasks.base import Dataset
from pipeline.training import checkpoints
from pipeline.training.initial import Initial
from pipeline.training.meters import Meters
from pipeline.training.monitor import Monitor, Pace


@dataclass(frozen=True)
class Trainer:
    spec: TrainSpec
    dataset: Dataset
    cost: Cost
    run: Location
    scratch: Path | None
    description: Description
    settings: TrainSettings
    execution: Execution
    recorded: Stored
    first_step: int
    restarts: int
    lease: Lease
    initial: Initial | None

    def train(self, rank: Rank) -> None:
        settings, steps, meters = self.settings, range(self.first_step, self.settings.steps), Meters(rank.device)
        spared = (
            0 if isinstance(self.run, Path) else self.cost.checkpoint_bytes(settings)
        )  # One for S3 needs the same disk.
        with (
            self.dataset.batches(rank, steps, self.scratch, spared) as batches,
            stop.deferred(),
            rank.process_group(),
            closing(self._open_log()) if rank.is_leader else nullcontext() as log,
            BackgroundWorker() as saver,
            fusing(self.execution.compile),  # This is for the batches' random draws.
        ):
            vote, pace = Vote(rank), self._pace(rank)
            work = (self.spec.config, self.execution, settings.routing_share, settings.posthoc_ema)
            compiled = CompiledCode(compiled_folder(), work, rank, enabled=self.execution.compile)
            engine, teach = self._start_engine(rank, meters), self.dataset.teacher(rank, self.execution)
            monitor = Monitor(settings, log, meters, pace, self._validator(engine, rank))

            for step, batch in zip(steps, meters.waiting_for(batches), strict=True):
                monitor.record(done := step + 1, self._step(engine, step, teach(batch), rank, meters))
                compiled.keep()
                saver.poll()
                stopping = vote.anyone(stop.is_requested())
                if stopping or settings.saves_at(done):
                    monitor.check(done)
                    saver.wait()  # Host memory must never hold two checkpoints.
                    saver.start(partial(self._save, done, engine.gather(), log))
                if stopping:
                    break
            engine.close()
        if done < settings.steps:
            if rank.is_leader:
                say(f"Saved step {done:,} on request.")
            raise Stopped

    def _step(self, engine: Engine, step: int, batch: Batch, rank: Rank, meters: Meters) -> Terms:
        if step == self.settings.routing_until and step > self.first_step and self.settings.routing_share:
            engine.change_loss(self._loss_at(step, meters))
        rank.seed(derive_seed("dropout", self.settings.seed, step, rank.index))
        terms = engine.step(batch.split(self.execution.micro_batch), self.settings.learning_rate_at(step))
        if updates := [loss.update_state for loss in losses_of(engine.module) if loss.update_state]:
            dist.all_reduce(sums := torch.stack([term.double() for term in terms.values()]))
            for update in updates:
                update(dict(zip(terms, sums / rank.count, strict=True)) | {"applied": terms["applied"]})
        return terms

    def _loss_at(self, step: int, meters: Meters) -> Callable[[Any, Batch], Terms]:
        return meters.forward_pass()(partial(training_loss, routing=self.settings.routing_at(step, self.spec.config)))

    def _pace(self, rank: Rank) -> Pace:
        units = self.dataset.units_per_example * self.settings.global_batch
        ceiling = rank.count * matmul_flops(rank.device, self.execution.dtype)
        return Pace(self.dataset.unit, units, partial(self.cost.step_gflops, self.settings), ceiling)

    def _start_engine(self, rank: Rank, meters: Meters) -> Engine:
        settings = self.settings
        state = checkpoints.load(self.run, self.first_step, rank) if self.first_step else None
        torch.manual_seed(derive_seed("weights", settings.seed))
        model = self.spec.build(state.parts["raw"] if state else None).set_execution(self.execution)
        if self.initial and not state:
            self.initial.load_into(model)
        adamw = AdamW(
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
            ema_decay=settings.ema_decay,
            ema_ramp=settings.ema_ramp,
            ema_corrected=not format_1.began_in_it(self.recorded.settings),
            power_emas={
                name: posthoc.exponent(width) for name, width in posthoc.WIDTHS.items() if settings.posthoc_ema
            },
            groups={name: ParameterGroup(**options) for name, options in parameter_groups(model).items()},
        )
        blank = blank_batch(model, self.execution.micro_batch, settings.global_batch).to(rank.device)
        return Engine(model, self._loss_at(self.first_step, meters), blank, adamw, self.execution, rank, state)

    def _validator(self, engine: Engine, rank: Rank) -> Callable[[], Tensor] | None:
        parts = [part for batch in self.dataset.validation(rank) for part in batch.split(self.execution.micro_batch)]
        term = engine.module.objective.validation_term
        return (lambda: engine.evaluate(parts)[term]) if parts else None

    def _open_log(self) -> MetricsLog:
        gauges.show(restarts=self.restarts, skipped_steps_total=0)
        gauges.labelled.update(ScoreGauges(self.run).by_name())
        _note_checkpoint(self.first_step)
        project, name = self.settings.wandb, run_name(self.run.resolve())
        mirror = Mirror(project, name, self.run, self.recorded.settings) if project else None
        return MetricsLog(self.run, self.first_step, self.lease, mirror)

    def _save(self, step: int, state: State, log: MetricsLog | None) -> None:
        if not log:  # Only the leader has the state.
            return
        log.flush()
        snapshot = self.settings.keeps_snapshot_of(step)
        checkpoints.save(self.run, step, state, self.description, self.recorded, self.lease, snapshot=snapshot)
        _note_checkpoint(step)
        checkpoints.prune(self.run, self.settings.keep_checkpoints)


def _note_checkpoint(step: int) -> None:
    """After a restart the age counts from then, since it stands for the work that a kill would lose."""
    saved = time.monotonic()
    gauges.show(checkpoint_step=step, checkpoint_age_seconds=lambda: time.monotonic() - saved)
