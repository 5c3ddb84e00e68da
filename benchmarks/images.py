"""The stages of images. Each benchmark takes a case and a scratch folder, and yields rows of the table."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import image_baselines as baselines
from benchmarks import inputs
from benchmarks.case import Case
from benchmarks.measure import REPEATS, WARM_SHARDS, Row, Side, both, ceiling, rate, run_dit, shard_to_shard, steady
from dit.models.counting import gflops
from dit.models.vae import vae_gflops
from infra.background import prefetch
from infra.launch.rank import Rank
from infra.telemetry.metrics import read_metrics
from pipeline.settings.recipe import Recipe
from pipeline.settings.training import TrainSettings
from pipeline.shards.format import ShardManifest
from pipeline.tasks.images.dataset import LatentDataset

SHARDS = WARM_SHARDS + REPEATS
_SHARDS_IN_A_COUNT = 4


def train_command(case: Case, data: Path, run: Path) -> tuple:
    model = ("--model.name", case.model, "--size", case.size, "--routing-share", 0.5 * case.routed)
    flags = (*model, "--global-batch", case.batch, *case.fast_path, *case.precision)
    return "train", "dit-xl2-256", "--data", data, "--out", run, *flags


def logged_rate(case: Case, command: tuple, run: Path, key: str) -> Side:
    measured = run_dit(*command, "--steps", (1 + REPEATS) * case.steps, "--log-every", case.steps)
    return Side(median(row[key] for row in read_metrics(run)[1:]), measured.peak_bytes, measured.kernels)


def train(case: Case, scratch: Path) -> Iterator[Row]:
    """Time whole steps, with DeepSpeed, the full loss, the EMA and data loading."""
    data, run = inputs.latent_shards(scratch / "latents", case.config, count=1024), scratch / "run"
    ours = partial(logged_rate, case, train_command(case, data, run), run, "images_per_second")
    sides = both(ours, partial(steady, baselines.training, case))
    yield Row(f"Training {case.title}{', routed' * case.routed}: images", *sides, ceiling(3 * gflops(case.config)))


def sample_rate(case: Case, scratch: Path, weights: Path, shard: int, steps: int, *flags: object) -> Side:
    """Sample-steps a second."""
    sizes = ("--count", SHARDS * shard, "--shard-size", shard, "--steps", steps)
    measured = run_dit("sample", weights, scratch / "out", *sizes, *case.fast_path, *case.precision, *flags)
    return shard_to_shard(measured, scratch / "out", shard * steps)


def sample(case: Case, scratch: Path) -> Iterator[Row]:
    """With a decoder of next to no work, as the baseline has none."""
    flags = ("--batch", case.batch, "--guidance", 1.5, "--decoder", inputs.random_vae(scratch / "vae", [4] * 4))
    ours = partial(sample_rate, case, scratch, inputs.weights(scratch, case.config), case.batch, 2 * case.steps, *flags)
    sides = both(ours, partial(steady, baselines.guided_sampling, case))
    yield Row(f"Guided sampling {case.title}: image-steps", *sides, ceiling(2 * gflops(case.config)))


def decode(case: Case, scratch: Path) -> Iterator[Row]:
    """`dit sample` with a model of next to no work, to finished shards of PNG. As a flow, it gives latents near 1."""
    config = case.config.model_copy(update={"depth": 1, "width": 16, "heads": 1, "objective": "flow"})
    vae = inputs.vae(scratch, case)
    weights, shard = inputs.weights(scratch, config), case.count // _SHARDS_IN_A_COUNT
    ours, baseline = both(
        partial(sample_rate, case, scratch, weights, shard, 2, "--decoder", vae),
        partial(steady, baselines.coding, case, vae, "decode"),
    )
    limit = ceiling(2 * gflops(config) + vae_gflops("decoder", case.size))
    yield Row(f"Decoding at {case.size} px: images", ours._replace(rate=ours.rate / 2), baseline, limit)


def encode(case: Case, scratch: Path) -> Iterator[Row]:
    """Time the way from JPEG files to finished shards."""
    vae, shard, out = inputs.vae(scratch, case), case.count // _SHARDS_IN_A_COUNT, scratch / "out"
    flags = ("--size", case.size, "--vae", vae, "--shard-size", shard, *case.fast_path)
    images = inputs.jpeg_folder(scratch / "images", replace(case, count=SHARDS * shard))
    ours, baseline = both(
        lambda: shard_to_shard(run_dit("encode", images, out, *flags), out, 2 * shard),
        partial(steady, baselines.coding, case, vae, "encode"),
    )
    yield Row(f"Encoding at {case.size} px: views", ours, baseline, ceiling(vae_gflops("encoder", case.size)))


def read(case: Case, scratch: Path) -> Iterator[Row]:
    """The trainer's loader, shuffled and checksummed, with all its threads held to one core."""
    for count in (4_096, 40_960):
        data = inputs.latent_shards(scratch / str(count), case.config, count)
        ours = steady(_read_shuffled, case, data, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        baseline = steady(baselines.reading, data, count, CUDA_VISIBLE_DEVICES="")
        yield Row(f"Reading {count:,} latents on one core: examples", ours, baseline)


def _read_shuffled(case: Case, data: Path) -> float:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    steps, batch = range(1280), 32

    def one_pass() -> None:
        recipe = Recipe(train=TrainSettings(global_batch=batch))
        _, read = LatentDataset(data, ShardManifest.read(data, "latents"), case.config, recipe).open(Rank())
        for _ in prefetch(read, steps, threads=4, depth=8):
            pass

    return rate(one_pass, len(steps) * batch)
