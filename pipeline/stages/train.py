"""Latent shards to a run. Everything that can be refused is refused here, before any rank starts."""

from pathlib import Path

import numpy as np
import torch

from dit.models.config import DiTConfig
from dit.models.dit import DiT
from dit.weights.native import Description, Latents, checkpoint_folder
from infra.devices import default_device
from infra.engine import memory
from infra.engine.zero import PARTS, Execution
from infra.errors import UserError
from infra.launch.local import count_ranks, launch
from infra.telemetry.terminal import say
from pipeline.folders import Output
from pipeline.manifests import MANIFEST, FileRecord, Manifest, fingerprint, verify
from pipeline.settings.recipe import Recipe
from pipeline.settings.stages import TrainSettings
from pipeline.shards.format import ShardManifest
from pipeline.shards.reader import ShardReader
from pipeline.stages.options import DTYPES, Options, choose_compile, choose_precision, show_plan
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
)
_BYTES_PER_VALUE = 4


def train(recipe: Recipe, data: Path, out: Path, options: Options) -> None:
    shards = ShardManifest.read(data, "latents")
    if (size := shards.settings["size"]) != recipe.encode.size:
        raise UserError(
            f"The recipe is for {recipe.encode.size} px, but {data} was encoded at {size} px. "
            f"Encode with --size {recipe.encode.size}, or train with --size {size}."
        )
    config = recipe.model.config(size, len(shards.classes or ()))
    ranks = count_ranks(options.ranks_per_node)
    settings, execution = plan_execution(recipe.train, config, ranks)
    recorded = {
        "model": config.model_dump(mode="json"),
        "train": settings.model_dump(mode="json"),
        "data": {"location": str(data.resolve()), "images": shards.count, "fingerprint": _identity(shards)},
        "ranks": ranks,
    }
    output = Output(out, "run", recorded, _MAY_CHANGE)
    output.check()
    step = checkpoints.newest_step(out)
    if step > settings.steps or (step == settings.steps and (out / MANIFEST).exists()):
        say(f"{out} is already at step {step:,}. Asking for more steps extends it.")
        return
    verify(data, shards.files, shards.remedy, checksum=False)
    parameters = _count_parameters(config)
    whole = checkpoints.whole_at_once(settings, step, out)
    output.check_space(whole * len(PARTS) * parameters * _BYTES_PER_VALUE, "saving checkpoints")
    summary = _summary(config, parameters, shards.count, settings, execution, ranks, step)
    if options.dry_run:
        say(summary)
        show_plan("train", recorded)
        return

    with output.claim() as lease:
        step = checkpoints.newest_step(out)
        if step < settings.steps:
            if step:
                checkpoints.check(out, step)
            else:  # a restart need not read all the data first: each example is also checked as it is read
                verify(data, shards.files, shards.remedy, checksum=True, show=len(shards.shards) > 100)
            description = Description(model=config, kind="ema", latents=_describe_latents(data, shards, settings))
            (out / MANIFEST).unlink(missing_ok=True)
            checkpoints.prune(out, settings.keep_checkpoints)
            say(summary + (f" Resuming from step {step:,}." if step else ""))
            launch(Trainer(data, out, description, settings, execution, recorded, step, lease).train, ranks)
        checkpoints.prune(out, settings.keep_checkpoints)
        last = checkpoint_folder(out, checkpoints.newest_step(out)).relative_to(out)
        files = [FileRecord.of(out, name) for name in ("metrics.jsonl", f"{last}/{MANIFEST}")]
        lease.check()
        Manifest(kind="run", settings=recorded, files=files).write(out)
    say(f"{out} is at step {settings.steps:,}.")


def plan_execution(settings: TrainSettings, config: DiTConfig, ranks: int) -> tuple[TrainSettings, Execution]:
    """The settings with every default that depends on the machine filled in, and what the engine needs of them."""
    rank_batch, remainder = divmod(settings.global_batch, ranks)
    if remainder:
        raise UserError(
            f"The global batch, {settings.global_batch}, does not divide among {ranks} ranks. "
            "Change --global-batch or --ranks-per-node."
        )
    device, precision = default_device(), choose_precision(settings.precision)
    dtype = DTYPES[precision]
    budget = memory.activation_budget(
        device, memory.state_bytes(_count_parameters(config), ranks, settings.zero, dtype)
    )
    example_bytes = config.activations * dtype.itemsize
    micro_batch = settings.micro_batch or memory.fitting_micro_batch(rank_batch, example_bytes, budget)
    if rank_batch % micro_batch:
        raise UserError(
            f"The micro-batch, {micro_batch}, does not divide the {rank_batch} images that each rank takes of the "
            f"global batch of {settings.global_batch}. Choose a divisor, or leave --micro-batch out."
        )
    compile = choose_compile(settings.compile)
    graphs = settings.cuda_graphs and device.type == "cuda" and settings.zero < 3  # ZeRO-3 moves the weights
    chosen = {"precision": precision, "micro_batch": micro_batch, "compile": compile, "cuda_graphs": graphs}
    execution = Execution(settings.zero, dtype, micro_batch, rank_batch // micro_batch, compile, graphs)
    return settings.model_copy(update=chosen), execution


def _summary(
    config: DiTConfig,
    parameters: int,
    images: int,
    settings: TrainSettings,
    execution: Execution,
    ranks: int,
    step: int,
) -> str:
    summary = (
        f"Training {parameters / 1e6:,.1f} M parameters ({config.gflops:.4g} Gflops) on {images:,} images of "
        f"{config.classes:,} classes: {ranks} {default_device().type} rank{'s' * (ranks > 1)} x "
        f"{execution.accumulation} x {execution.micro_batch} images a step, {settings.precision}, ZeRO-{settings.zero}."
    )
    snapshots = (settings.steps - step) // (settings.snapshot_every or settings.checkpoint_every)
    gigabytes = snapshots * parameters * _BYTES_PER_VALUE / 1e9
    return summary + (f" EMA snapshots will take {gigabytes:,.0f} GB by the end." if gigabytes > 1 else "")


def _count_parameters(config: DiTConfig) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in DiT(config).parameters())


def _identity(shards: ShardManifest) -> str:
    """Of the images and how they were encoded, not of the bytes: purged shards can be remade on other hardware."""
    settings = shards.settings
    made_from = [(shard.inputs, shard.skipped) for shard in shards.shards]
    return fingerprint(settings["source"]["file_names"], settings["vae"], settings["scale"], made_from)


def _describe_latents(data: Path, shards: ShardManifest, settings: TrainSettings) -> Latents:
    null_label = len(shards.classes or ())
    seen = np.append(ShardReader(data, shards).labels, [null_label] if settings.label_dropout else [])
    unseen = np.setdiff1d(np.arange(null_label + 1), seen)
    return Latents(vae=shards.settings["vae"], scale=shards.settings["scale"], unseen_labels=tuple(unseen.tolist()))
