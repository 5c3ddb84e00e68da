"""The training loop, as one rank runs it."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from dit.execution import Tuning
from dit.models.families import build
from dit.randomness import derive_seed
from dit.weights.native import Description
from infra.background import BackgroundWorker
from infra.compiled import CompiledCode
from infra.devices import matmul_flops
from infra.engine.optimizer import AdamW
from infra.engine.zero import Engine, Execution, State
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
from pipeline.planning.costs import checkpoint_bytes, step_gflops
from pipeline.results.gauges import ScoreGauges
from pipeline.settings.site import compiled_folder
from pipeline.settings.training import TrainSettings
from pipeline.training import checkpoints
from pipeline.training.initial import Initial
from pipeline.training.meters import Meters
from pipeline.training.monitor import Monitor, Pace
from pipeline.training.subject import Course, Loss, Subject


@dataclass(frozen=True)
class Trainer:
    subject: Subject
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
        settings, course = self.settings, self.subject.open(self.settings, rank)
        steps, meters = range(self.first_step, settings.steps), Meters(rank.device)
        with ExitStack() as stack:
            if self.scratch:
                # A checkpoint on its way to or from S3 may need the same disk.
                spared = 0 if isinstance(self.run, Path) else checkpoint_bytes(self.subject.config)
                stack.enter_context(course.reader.staged_in(self.scratch, spared))
            stack.enter_context(stop.deferred())
            stack.enter_context(rank.process_group())
            log = stack.enter_context(closing(self._open_log())) if rank.is_leader else None
            saver, vote = stack.enter_context(BackgroundWorker()), Vote(rank)
            pace = self._pace(rank)
            work = (self.subject.config, self.execution, settings.kernels, settings.precision, settings.routing_share)
            compiled = CompiledCode(compiled_folder(), work, rank, enabled=self.execution.compile)
            engine = self._start_engine(course, rank, meters)
            validate = partial(self._validate, course, engine) if course.validation else None
            monitor = Monitor(settings, log, meters, pace, validate)

            for step, batch in zip(steps, meters.waiting_for(course.batches(steps)), strict=True):
                if step in course.later_losses and step > self.first_step:
                    engine.change_loss(_metered(course.loss_at(step), meters))
                rank.seed(derive_seed("dropout", settings.seed, step, rank.index))
                numbers = engine.step(batch.split(self.execution.micro_batch), settings.learning_rate_at(step))
                course.observe(numbers)
                compiled.keep()
                done = step + 1
                monitor.record(done, numbers)
                saver.poll()
                stopping = vote.anyone(stop.is_requested())
                if stopping or settings.saves_at(done):
                    monitor.check(done)
                    saver.wait()  # so that host memory never holds two checkpoints
                    state = engine.gather()._replace(extra={name: x.tolist() for name, x in course.state.items()})
                    if log:
                        saver.start(partial(self._save, done, state, log))
                    del state
                if stopping:
                    break
            engine.close()
        if done < settings.steps:
            if rank.is_leader:
                say(f"Saved step {done:,} on request.")
            raise Stopped

    def _pace(self, rank: Rank) -> Pace:
        (unit, in_an_example), gflops = self.subject.unit, partial(step_gflops, self.subject.config, self.settings)
        ceiling = rank.count * matmul_flops(rank.device, self.execution.dtype)
        return Pace(unit, in_an_example * self.settings.global_batch, gflops, ceiling)

    def _start_engine(self, course: Course, rank: Rank, meters: Meters) -> Engine:
        settings = self.settings
        state = checkpoints.load(self.run, self.first_step, rank) if self.first_step else None
        torch.manual_seed(derive_seed("weights", settings.seed))
        model = build(self.subject.config, dict(state.parts["raw"]) if state else None)
        self.subject.prepare(model, fresh=not state)
        if self.initial and not state:
            self.initial.load_into(model)
        model.tune(Tuning(self.execution.compile, bool(settings.kernels), fp8=settings.precision == "fp8"))
        for name, values in state.extra.items() if state else ():
            course.state[name].copy_(torch.tensor(values, dtype=torch.float64))
        loss = _metered(course.loss_at(self.first_step), meters)
        adamw = AdamW(
            betas=settings.betas,
            weight_decay=settings.weight_decay,
            clip_norm=settings.clip_norm,
            ema_decay=settings.ema_decay,
            ema_ramp=settings.ema_ramp,
            ema_corrected=not format_1.began_in_it(self.recorded.settings),
            apart=course.apart,
        )
        return Engine(model, loss, course.blank(self.execution.micro_batch), adamw, self.execution, rank, state)

    def _validate(self, course: Course, engine: Engine) -> Tensor:
        parts = [part for batch in course.validation for part in batch.split(self.execution.micro_batch)]
        return engine.evaluate(parts)[course.validated_term]

    def _open_log(self) -> MetricsLog:
        gauges.show(restarts=self.restarts, skipped_steps_total=0)
        gauges.labelled.update(ScoreGauges(self.run).by_name())
        _note_checkpoint(self.first_step)
        project, name = self.settings.wandb, run_name(self.run.resolve())
        mirror = Mirror(project, name, self.run, self.recorded.settings) if project else None
        return MetricsLog(self.run, self.first_step, self.lease, mirror)

    def _save(self, step: int, state: State, log: MetricsLog) -> None:
        log.flush()
        snapshot = self.settings.keeps_snapshot_of(step)
        checkpoints.save(self.run, step, state, self.description, self.recorded, self.lease, snapshot=snapshot)
        _note_checkpoint(step)
        checkpoints.prune(self.run, self.settings.keep_checkpoints)


def _metered(loss: Loss, meters: Meters) -> Loss:
    return meters.forward_pass()(loss)


def _note_checkpoint(step: int) -> None:
    """After a restart the age counts from then, since it stands for the work that a kill would lose."""
    saved = time.monotonic()
    gauges.show(checkpoint_step=step, checkpoint_age_seconds=lambda: time.monotonic() - saved)
