"""Latent or token shards to a run. Everything that can be refused is refused here, before any rank starts."""

import os
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dit.execution import Execution
from dit.models.config import ModelConfig
from dit.training import TrainSpec
from dit.weights.native import Description, checkpoint_folder
from dit.weights.teachers import teacher_folder
from infra.errors import UserError
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.launcher import Launcher
from infra.storage.files import Location
from infra.telemetry.metrics import METRICS
from infra.telemetry.terminal import say
from pipeline.folders import extensions
from pipeline.folders.manifests import MANIFEST, FileRecord, Manifest, verify
from pipeline.folders.output import Output, run_output, stored_settings
from pipeline.folders.weights import find_weights, identify
from pipeline.planning.costs import Cost
from pipeline.planning.execution import plan_training
from pipeline.results.state import attempt
from pipeline.self_check.blame import blaming_the_compiler
from pipeline.self_check.guard import SelfCheck
from pipeline.self_check.training import TrainingTrial
from pipeline.self_check.verdict import Verdict
from pipeline.settings.idle import idle_in_a_run
from pipeline.settings.recipe import Recipe
from pipeline.settings.training import TrainSettings
from pipeline.tasks import task_of
from pipeline.tasks.base import Dataset
from pipeline.training import checkpoints, ledger
from pipeline.training.initial import Initial, is_replaced
from pipeline.training.loop import Trainer


@dataclass(frozen=True, kw_only=True)
class Train(Job):
    stage = "train"
    is_distributed = True

    data: Location
    recipe: Recipe
    scratch: Path | None

    @property
    def model(self) -> ModelConfig:
        return self._dataset().config

    def progress(self) -> int:
        return checkpoints.newest_step(self.out)

    def downloads(self) -> list:
        initial, teacher = self.recipe.train.init_from, self.recipe.train.teacher
        found: list = [(find_weights, initial)] if initial and not self.progress() else []
        return found + ([(teacher_folder, teacher)] if teacher else [])

    def finished(self) -> str | None:
        step, settings = self.progress(), self.recipe.train
        if step < settings.steps or (step == settings.steps and not (self.out / MANIFEST).is_file()):
            return None
        dataset = self._dataset()
        self._check(output := self._output(dataset, settings, 1, self._initial(dataset)))
        return f"{self.out} is already at step {step:,}. Asking for more steps extends it.{output.code_changes()}"

    def plan(self, machines: Machines) -> Plan:
        dataset = self._dataset()
        settings, execution = plan_training(self.recipe.train, _spec(dataset), machines)
        cost = Cost.of(dataset.config, settings)
        initial = self._initial(dataset)
        output = self._output(dataset, settings, machines.ranks, initial).with_settings({"cost": cost._asdict()})
        self._check(output)
        step = self.progress()
        verify(self.data, dataset.shards.files, dataset.shards.remedy, checksum=False)
        whole = checkpoints.whole_at_once(settings, step, self.out)
        output.check_space(whole * cost.checkpoint_bytes(settings), "saving checkpoints")
        say(_summary(dataset, cost, settings, execution, machines, step))
        if initial and not step:
            say(initial.summary)
        return Plan(output.settings, partial(self._train, output, dataset, cost, settings, execution, initial))

    def _check(self, output: Output) -> None:
        output.check()
        ledger.check_nothing_is_lost(self.out)
        checkpoints.check_belong(output)
        if output.step:
            checkpoints.check_weights(self.out, output.step)

    def _dataset(self) -> Dataset:
        return task_of(self.recipe).dataset(self.recipe, self.data)

    def _initial(self, dataset: Dataset) -> Initial | None:
        """A run that has started from them no longer needs them: they may be gone, or their own run have moved on."""
        settings, stored = self.recipe.train, self.progress() and stored_settings(self.out, "run")
        before = stored["train"].get("init_from") if stored else None
        if before and not settings.init_from:
            raise UserError(f"{self.out} was started from {before}. To resume it, give --init-from {before} again.")
        if not settings.init_from:
            return None
        if (
            stored
            and before == str(settings.init_from)
            and not is_replaced(settings.init_from, stored["initial_weights"])
        ):
            return None
        return Initial.of(settings.init_from, dataset.describe(), self.recipe.extensions)

    def _output(self, dataset: Dataset, settings: TrainSettings, ranks: int, initial: Initial | None) -> Output:
        recorded = {"model": dataset.config.model_dump(mode="json"), "train": settings.model_dump(mode="json")}
        earlier = (stored_settings(self.out, "run") or {}).get("initial_weights") if settings.init_from else None
        started = {"initial_weights": initial.weights.sha256 if initial else earlier, "ranks": ranks}
        recorded["components"] = {name: x.model_dump() for name, x in _spec(dataset).auxiliary_losses.items()}
        return run_output(self.out, recorded | dataset.recorded() | started, idle_in_a_run(self.recipe))

    def _describe(self, dataset: Dataset, settings: TrainSettings, step: int, initial: Initial | None) -> Description:
        before = (
            identify(self.out, step, True, None, self.recipe.extensions)
            if step
            else initial.weights
            if initial
            else None
        )
        in_fp8 = settings.precision == "fp8" or bool(before and before.description.trained_in_fp8)
        return dataset.describe().model_copy(update={"trained_in_fp8": in_fp8})

    def _train(
        self,
        output: Output,
        dataset: Dataset,
        cost: Cost,
        settings: TrainSettings,
        execution: Execution,
        initial: Initial | None,
        launcher: Launcher,
    ) -> None:
        data, out, shards = self.data, self.out, dataset.shards
        with output.claim() as lease, attempt(out, lease) as restarts:
            self._check(output := replace(output, step=self.progress()))  # this job may have waited for another
            ledger.catch_up(out)
            if (step := self.progress()) < settings.steps:
                if step:
                    checkpoints.check(out, step)
                elif isinstance(data, Path):  # each example is also checked as it is read, which must do for S3
                    verify(data, shards.files, shards.remedy, checksum=True, show=len(shards.shards) > 100)
                description = self._describe(dataset, settings, step, initial)
                ledger.keep_the_log(out, step)
                (out / MANIFEST).unlink(missing_ok=True)
                checkpoints.prune(out, settings.keep_checkpoints)
                what = (spec := _spec(dataset), dataset, cost, out, self._scratch(), description, settings, execution)
                extensions.record(out, (spec.config.components | dict(spec.auxiliary_losses)).values())
                trainer = Trainer(*what, output.stored(), step, restarts, lease, initial)
                trial = TrainingTrial(spec, dataset, settings)
                check = SelfCheck(self.recipe.train, execution, launcher.machines, trial)
                output = check.run(launcher, partial(self._launch, trainer, output))
            last = f"checkpoints/{checkpoint_folder(out, self.progress()).name}/{MANIFEST}"
            files = [FileRecord.of(name, out / name) for name in (METRICS, last) if (out / name).is_file()]
            lease.check()
            Manifest(**dict(output.stored()), files=files).write(out)
        say(f"{out} is at step {settings.steps:,}.")

    def _launch(self, trainer: Trainer, output: Output, launcher: Launcher, verdict: Verdict) -> Output:
        """Start from the newest checkpoint, as a fast path may fail in mid-run. Record the path in the settings."""
        path, step = verdict.execution.fast_path, self.progress()
        output = output.with_settings({"train": path, "stepped_down": list(verdict.stepped_down)})
        trainer.lease.check()
        output.record()
        if step:
            say(f"Resuming from step {step:,}.")
        trainer = replace(
            trainer,
            settings=trainer.settings.model_copy(update=path),
            execution=verdict.execution,
            recorded=output.stored(),
            first_step=step,
        )
        launcher.run_distributed(partial(blaming_the_compiler, trainer.train))
        return output

    def _scratch(self) -> Path | None:
        """Variables are expanded only now, because some, such as SLURM_TMPDIR, exist only in a job."""
        if self.scratch is None:
            return None if isinstance(self.data, Path) else Path(tempfile.gettempdir())
        if "$" in (scratch := os.path.expandvars(self.scratch)):
            say(f"The shards are not staged: `scratch` is {scratch}, and that variable is not set here.")
            return None
        return Path(scratch)


def _spec(dataset: Dataset) -> TrainSpec:
    return task_of(dataset.recipe).train_spec(dataset.recipe, dataset.config)


def _summary(
    dataset: Dataset, cost: Cost, settings: TrainSettings, execution: Execution, machines: Machines, step: int
) -> str:
    ranks, hardware = machines
    summary = (
        f"Training {cost.parameters / 1e6:,.1f} M parameters ({cost.gflops:.4g} Gflops) on {dataset.summary()}: "
        f"{ranks} {hardware.kind} rank{'s' * (ranks > 1)} x {execution.accumulation} x {execution.micro_batch} "
        f"examples a step, {settings.precision}, ZeRO-{settings.zero}."
    )
    if settings.routing_share:
        ends = (settings.routing_until or settings.steps) < settings.steps
        summary += f" {settings.routing_share:.0%} of the tokens skip the middle blocks"
        summary += (
            f" until step {settings.routing_until:,}."
            if ends
            else " to the last step. For guided sampling, set --routing-until a little before that."
        )
    if hardware.is_guess:
        summary += " The job settles what depends on the device once it has its nodes."
    gigabytes = cost.snapshot_bytes(settings, step) / 1e9
    return summary + (f" EMA snapshots will take {gigabytes:,.0f} GB by the end." if gigabytes > 1 else "")
