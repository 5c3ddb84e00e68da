"""Each benchmark takes a case and a scratch folder, and yields rows of the table."""

import os
import tracemalloc
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks import baselines, inputs
from benchmarks.case import ON_GPU, REPEATS, Case, Row, isolated, rate, run_dit
from dit.models.dit import DiT
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.generate import generate
from dit.randomness import RowRandom
from infra.devices import Hardware, default_device
from infra.launch.rank import Rank
from infra.telemetry.metrics import read_metrics
from pipeline.sampling.weights import prepare_for_sampling
from pipeline.shards.format import ShardManifest
from pipeline.shards.reader import ShardReader
from pipeline.stages.choices import DTYPES, choose_compile, choose_precision
from pipeline.training.batches import Order, latent_batches

HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}  # the `dit` command sets this for itself


def train(case: Case, scratch: Path) -> Iterator[Row]:
    """`dit train` as users run it, with DeepSpeed, the full loss, the EMA and data loading."""
    data = inputs.latent_shards(scratch / "latents", case, count=4096)
    run_dit(
        *("train", "dit-xl2-256", "--data", data, "--out", scratch / "run", "--model.name", case.model),
        *("--size", case.size, "--global-batch", case.batch),
        *("--steps", (1 + REPEATS) * case.steps, "--log-every", case.steps),
    )
    ours = median(row["images_per_second"] for row in read_metrics(scratch / "run")[1:])
    with patch.dict(os.environ, HUGE_PAGES):
        baseline = isolated(baselines.training, case)
    yield Row(f"Training {case.model}, batch {case.batch}, images", ours, baseline, "diffusers, compiled")


def sample(case: Case, scratch: Path) -> Iterator[Row]:
    """The denoising loop of `dit sample`. Decoding is left out on both sides."""
    with patch.dict(os.environ, HUGE_PAGES):
        ours, baseline = isolated(_guided_sampling, case), isolated(baselines.guided_sampling, case)
    yield Row(f"Guided sampling {case.model}, batch {case.batch}, image-steps", ours, baseline, "diffusers, compiled")


def _guided_sampling(case: Case) -> float:
    device, hardware = default_device(), Hardware.here()
    with device:
        model = DiT(case.config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.02)  # products of zeros draw less power, and run faster
    model = prepare_for_sampling(
        model, device, DTYPES[choose_precision(None, hardware)], choose_compile(None, hardware)
    )
    chain, rows = Chain(case.steps, device), torch.arange(case.batch, device=device)
    return rate(
        lambda: generate(model, chain, rows, RowRandom(rows), sampler="ddpm", guidance=1.5, guided_channels=3),
        case.steps * case.batch,
    )


def encode(case: Case, scratch: Path) -> Iterator[Row]:
    """`dit encode`, from JPEG files to finished shards, timed from the first shard to the last."""
    vae, shard_size = inputs.vae(scratch / "vae", case), case.images // 4
    source = inputs.jpeg_folder(scratch / "images", case)
    run_dit("encode", source, scratch / "out", "--size", case.size, "--vae", vae, "--shard-size", shard_size)
    first, *_, last = (file.stat().st_mtime for file in sorted((scratch / "out").glob("*.tar")))
    ours, work = 2 * (case.images - shard_size) / (last - first), f"Encoding at {case.size} px, views"
    yield Row(work, ours, isolated(baselines.encoding, case, vae), "diffusers, fp32")
    if not ON_GPU:
        with patch.dict(os.environ, HUGE_PAGES):
            yield Row(work, ours, isolated(baselines.encoding, case, vae), "diffusers, fp32, given huge pages too")


def read(case: Case, scratch: Path) -> Iterator[Row]:
    """The trainer's loader, shuffled and checksummed, with all its threads held to one core."""
    for count in (4_096, 40_960):
        data = inputs.latent_shards(scratch / str(count), case, count)
        with patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}):
            ours, peak_bytes = isolated(_read_shuffled, case, data)
        baseline = isolated(baselines.reading, data, count)
        work = f"Reading {count:,} latents in {peak_bytes / 1e6:.0f} MB, examples on a core"
        yield Row(work, ours, baseline, "webdataset, in order")


def _read_shuffled(case: Case, data: Path) -> tuple[float, int]:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    steps, batch = range(1280), 32

    def one_pass() -> None:
        reader = ShardReader(data, ShardManifest.read(data, "latents"))
        for _ in latent_batches(reader, Order(len(reader), batch, 0), steps, case.config.latent_shape, Rank()):
            pass

    examples_per_second = rate(one_pass, len(steps) * batch)
    tracemalloc.start()
    one_pass()
    return examples_per_second, tracemalloc.get_traced_memory()[1]
