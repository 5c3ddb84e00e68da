"""Latent shards to a run. Everything that can be refused is refused here, before any rank starts."""

import os
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from dit.models.config import DiTConfig
from dit.weights.native import Description, Latents, checkpoint_folder
from infra.engine import memory
from infra.engine.zero import Execution
from infra.errors import UserError
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.launcher import Launcher
from infra.storage.files import Location
from infra.telemetry.metrics import METRICS
from infra.telemetry.terminal import say
from pipeline.costs import checkpoint_bytes, snapshot_bytes
from pipeline.folders import Output
from pipeline.manifests import MANIFEST, FileRecord, Manifest, fingerprint, verify
from pipeline.results.state import attempt
from pipeline.settings.stages import ModelSettings, TrainSettings
from pipeline.shards.format import ShardManifest
from pipeline.shards.reader import ShardReader
from pipeline.stages.choices import DTYPES, choose_compile, choose_precision
from pipeline.training import checkpoints
from pipeline.training.loop import Trainer

_MAY_CHANGE = (
    "data.location",
    "ranks",
    "train.steps",
    "train.micro_batch",
    "train.zero",
    "train.precision",
    "train.compile",
    "train.cuda_graphs",
    "train.log_every",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.snapshot_every",
    "train.score_every",
)


@dataclass(frozen=True, kw_only=True)
class Train(Job):
    stage = "train"
    is_gang = True

    data: Location
    size: int
    model: ModelSettings
    settings: TrainSettings
    scratch: Path | None

    def progress(self) -> int:
        return checkpoints.newest_step(self.out)

    def finished(self) -> str | None:
        step = self.progress()
        if step < self.settings.steps or (step == self.settings.steps and not (self.out / MANIFEST).is_file()):
            return None
        shards, config = self._read_data()
        self._output(shards, config, self.settings, ranks=1).check()
        return f"{self.out} is already at step {step:,}. Asking for more steps extends it."

    def plan(self, machines: Machines) -> Plan:
        shards, config = self._read_data()
        settings, execution = plan_execution(self.settings, config, machines)
        output = self._output(shards, config, settings, machines.ranks)
        output.check()
        step = self.progress()
        verify(self.data, shards.files, shards.remedy, checksum=False)
        whole = checkpoints.whole_at_once(settings, step, self.out)
        output.check_space(whole * checkpoint_bytes(config), "saving checkpoints")
        say(_summary(config, shards.count, settings, execution, machines, step))
        return Plan(output.settings, partial(self._train, output, shards, config, settings, execution))

    def _read_data(self) -> tuple[ShardManifest, DiTConfig]:
        shards = ShardManifest.read(self.data, "latents")
        if (size := shards.settings["size"]) != self.size:
            raise UserError(
                f"The recipe is for {self.size} px, but {self.data} was encoded at {size} px. "
                f"Encode with --size {self.size}, or train with --size {size}."
            )
        return shards, self.model.config(size, len(shards.classes or ()))

    def _output(self, shards: ShardManifest, config: DiTConfig, settings: TrainSettings, ranks: int) -> Output:
        recorded = {
            "model": config.model_dump(mode="json"),
            "train": settings.model_dump(mode="json"),
            "data": {"location": str(self.data.resolve()), "images": shards.count, "fingerprint": _identity(shards)},
            "ranks": ranks,
        }
        return Output(self.out, "run", recorded, _MAY_CHANGE)

    def _train(
        self,
        output: Output,
        shards: ShardManifest,
        config: DiTConfig,
        settings: TrainSettings,
        execution: Execution,
        launcher: Launcher,
    ) -> None:
        data, out = self.data, self.out
        with output.claim() as lease, attempt(out, lease) as restarts:
            if (step := self.progress()) < settings.steps:
                if step:
                    checkpoints.check(out, step)
                    say(f"Resuming from step {step:,}.")
                elif isinstance(data, Path):  # each example is also checked as it is read, which must do for S3
                    verify(data, shards.files, shards.remedy, checksum=True, show=len(shards.shards) > 100)
                description = Description(model=config, kind="ema", latents=_describe_latents(data, shards, settings))
                (out / MANIFEST).unlink(missing_ok=True)
                checkpoints.prune(out, settings.keep_checkpoints)
                scratch = self._scratch()
                trainer = Trainer(
                    data, out, scratch, description, settings, execution, output.settings, step, restarts, lease
                )
                launcher.gang(trainer.train)
            checkpoints.prune(out, settings.keep_checkpoints)
            last = f"checkpoints/{checkpoint_folder(out, self.progress()).name}/{MANIFEST}"
            files = [FileRecord.of(name, out / name) for name in (METRICS, last)]
            lease.check()
            Manifest(kind="run", settings=output.settings, files=files).write(out)
        say(f"{out} is at step {settings.steps:,}.")

    def _scratch(self) -> Path | None:
        """Variables are expanded only now, because some, such as SLURM_TMPDIR, exist only in a job."""
        if self.scratch is None:
            return None if isinstance(self.data, Path) else Path(tempfile.gettempdir())
        if "$" in (scratch := os.path.expandvars(self.scratch)):
            say(f"The shards are not staged: `scratch` is {scratch}, and that variable is not set here.")
            return None
        return Path(scratch)


def plan_execution(settings: TrainSettings, config: DiTConfig, machines: Machines) -> tuple[TrainSettings, Execution]:
    """The settings with every default that depends on the machine filled in, and what the engine needs of them."""
    ranks, hardware = machines
    rank_batch, remainder = divmod(settings.global_batch, ranks)
    if remainder:
        raise UserError(
            f"The global batch, {settings.global_batch}, does not divide among {ranks} ranks. "
            "Change --global-batch, --nodes or --ranks-per-node."
        )
    precision = choose_precision(settings.precision, hardware)
    dtype = DTYPES[precision]
    budget = memory.activation_budget(hardware, memory.state_bytes(config.parameters, ranks, settings.zero, dtype))
    example_bytes = config.activations * dtype.itemsize
    micro_batch = settings.micro_batch or memory.fitting_micro_batch(rank_batch, example_bytes, budget)
    if rank_batch % micro_batch:
        raise UserError(
            f"The micro-batch, {micro_batch}, does not divide the {rank_batch} images that each rank takes of the "
            f"global batch of {settings.global_batch}. Choose a divisor, or leave --micro-batch out."
        )
    compile = choose_compile(settings.compile, hardware)
    graphs = settings.cuda_graphs and hardware.kind == "cuda" and settings.zero < 3  # ZeRO-3 moves the weights
    chosen = {"precision": precision, "micro_batch": micro_batch, "compile": compile, "cuda_graphs": graphs}
    execution = Execution(settings.zero, dtype, micro_batch, rank_batch // micro_batch, compile, graphs)
    return settings.model_copy(update=chosen), execution


def _summary(
    config: DiTConfig, images: int, settings: TrainSettings, execution: Execution, machines: Machines, step: int
) -> str:
    ranks, hardware = machines
    summary = (
        f"Training {config.parameters / 1e6:,.1f} M parameters ({config.gflops:.4g} Gflops) on {images:,} images of "
        f"{config.classes:,} classes: {ranks} {hardware.kind} rank{'s' * (ranks > 1)} x "
        f"{execution.accumulation} x {execution.micro_batch} images a step, {settings.precision}, ZeRO-{settings.zero}."
    )
    if hardware.is_guess:
        summary += " The job settles what depends on the device once it has its nodes."
    gigabytes = snapshot_bytes(config, settings, step) / 1e9
    return summary + (f" EMA snapshots will take {gigabytes:,.0f} GB by the end." if gigabytes > 1 else "")


def _identity(shards: ShardManifest) -> str:
    """Of the images and how they were encoded, not of the bytes: purged shards can be remade on other hardware."""
    settings = shards.settings
    made_from = [(shard.inputs, shard.skipped) for shard in shards.shards]
    return fingerprint(settings["source"]["file_names"], settings["vae"], settings["scale"], made_from)


def _describe_latents(data: Location, shards: ShardManifest, settings: TrainSettings) -> Latents:
    null_label = len(shards.classes or ())
    seen = np.append(ShardReader(data, shards).labels, [null_label] if settings.label_dropout else [])
    unseen = np.setdiff1d(np.arange(null_label + 1), seen)
    return Latents(vae=shards.settings["vae"], scale=shards.settings["scale"], unseen_labels=tuple(unseen.tolist()))
