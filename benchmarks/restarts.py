"""Measure the cost of a requeue: saving a checkpoint, loading it and starting up."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import image_baselines, inputs
from benchmarks.case import Case
from benchmarks.images import train_command
from benchmarks.measure import Row, Side, isolated, rate, run_dit, whole
from dit.models.dit import DiT
from dit.weights.native import Description
from infra.engine.optimizer import AdamW
from infra.engine.zero import State
from infra.launch.rank import Rank
from infra.storage import lease
from pipeline.folders.manifests import Stored
from pipeline.planning.costs import Cost
from pipeline.settings.training import TrainSettings
from pipeline.training import checkpoints


def start_up(case: Case, scratch: Path) -> Iterator[Row]:
    """Time two steps and a checkpoint, from scratch and resumed. An empty compiler cache imitates a new node."""
    data = inputs.latent_shards(scratch / "latents", case.config, count=64)
    for title, steps in (("Starting", 2), ("Resuming", 4)):
        ours, baseline = (
            run(TORCHINDUCTOR_CACHE_DIR=str(scratch / f"{side}-{steps}"), XDG_CACHE_HOME=str(scratch))
            for side, run in enumerate(
                [
                    partial(run_dit, *train_command(case, data, scratch / "run"), "--steps", steps),
                    partial(isolated, image_baselines.two_steps, case, scratch / "baseline.pt"),
                ]
            )
        )
        work = f"{title} {case.model} on a new node ({ours.seconds:.0f} s and {baseline.seconds:.0f} s): starts"
        yield Row(work, whole(ours, 1), whole(baseline, 1))


def save_and_load(case: Case, scratch: Path) -> Iterator[Row]:
    """Time checkpoints between host memory and a local disk. Only our side computes and verifies checksums."""
    ours, baseline = (
        isolated(_rates, case, scratch / name, name == "ours", CUDA_VISIBLE_DEVICES="") for name in ("ours", "torch")
    )
    for number, title in enumerate(("Saving", "Loading")):
        sides = [Side(side.result[number], side.peak_bytes) for side in (ours, baseline)]
        yield Row(f"{title} a checkpoint of {case.model}: GB", sides[0], sides[1])


def _rates(case: Case, folder: Path, is_ours: bool) -> tuple[float, float]:
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in DiT(case.config).named_parameters()}
    parts = {
        part: {name: torch.randn(shape) for name, shape in shapes.items()} for part in ("raw", *AdamW().state_keys)
    }

    def save() -> None:
        if is_ours:
            return checkpoints.save(
                folder, 1, State(parts, 1), description, Stored(kind="run", settings={}), held, snapshot=False
            )
        with (folder / "state.pt").open("wb") as file:
            torch.save(parts, file)
            os.fsync(file.fileno())

    def load() -> None:
        if is_ours:
            checkpoints.check(folder, 1)
        loaded = checkpoints.load(folder, 1, Rank()).parts if is_ours else torch.load(folder / "state.pt")
        for part, tensors in parts.items():
            for name, tensor in tensors.items():
                tensor.copy_(loaded[part][name])

    description, gigabytes = (
        Description(model=case.config, kind="ema"),
        Cost.of(case.config).checkpoint_bytes(TrainSettings()) / 1e9,
    )
    with lease.hold(folder) as held:
        return rate(save, gigabytes), rate(load, gigabytes)
