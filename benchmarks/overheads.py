"""What running unattended costs. Each benchmark yields lines of a table: what was measured, and the figure."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
import uuid
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks import inputs
from benchmarks.case import Case
from benchmarks.measure import rate, run_dit
from infra.launch.rank import Rank
from infra.storage import lease
from infra.storage.files import Location, locate, remove_tree, write_bytes
from infra.telemetry import gauges
from infra.telemetry.metrics import METRICS, MetricsLog, read_metrics
from infra.telemetry.prometheus import Exporter
from pipeline.settings.training import TrainSettings
from pipeline.training.meters import Meters
from pipeline.training.monitor import Monitor, Pace

Line = tuple[str, str]
_SCRAPE_SECONDS = 15
_SWEEP = Path(__file__).parents[1] / "sweeps/scaling.yaml"
_TINY = ("--model.depth", 1, "--model.width", 32, "--model.heads", 1, "--model.patch", 8, "--global-batch", 64)


def _step_seconds(case: Case, data: Location, out: Location, *flags: object) -> list[float]:
    """Return a value for each logged window."""
    run_dit("train", "dit-xl2-256", "--data", data, "--out", out, "--size", case.size, *flags)
    batch = json.loads((out / "settings.json").read_bytes())["settings"]["train"]["global_batch"]
    return [batch / row["images_per_second"] for row in read_metrics(out)]


def checkpoint(case: Case, scratch: Path) -> Iterator[Line]:
    data, every = inputs.latent_shards(scratch / "latents", case.config, count=4096), 3 * case.steps
    flags = ("--model.name", case.model, "--global-batch", case.batch, "--log-every", 1, "--checkpoint-every", every)
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):  # the writer needs a core, as it has beside a GPU
        seconds = _step_seconds(case, data, scratch / "run", *flags, "--steps", 4 * every)
    usual = median(seconds)
    yield f"A step of {case.model}, batch {case.batch}", f"{usual * 1e3:,.0f} ms"
    yield "Added to the step that gathers a checkpoint", f"{(median(seconds[every::every]) - usual) * 1e3:,.0f} ms"
    writing = median(max(seconds[start + 1 : start + every]) for start in range(every, 4 * every, every))
    yield "Added to the slowest later step, while it is written", f"{(writing - usual) * 1e3:,.0f} ms"


def telemetry(case: Case, scratch: Path) -> Iterator[Line]:
    """All that the loop does for its logs and gauges, with no model in it."""
    rank, steps = Rank(), 1000
    numbers = {name: torch.ones((), device=rank.device) for name in ("loss", "mse", "vb", "grad_norm", "applied")}
    gauges.reset()
    with rank.process_group(), lease.hold(scratch) as held, Exporter(scratch, "127.0.0.1", "train", "run").serving(0):
        meters = Meters(rank.device)
        monitor = Monitor(TrainSettings(), MetricsLog(scratch, 0, held), meters, Pace("images", 1, float, 1))

        def loop() -> None:
            for step in meters.waiting_for(iter(range(steps))):
                with meters.forward_pass():
                    monitor.record(step + 1, numbers)

        yield "Logs and gauges, for each step", f"{1e6 / rate(loop, steps):.0f} µs"
        address = json.loads(next(scratch.glob("train-*.json")).read_bytes())[0]["targets"][0]
        scrape = 1 / rate(lambda: urllib.request.urlopen(f"http://{address}").read(), 1)
        yield (
            f"A scrape, and its share of {_SCRAPE_SECONDS} s",
            f"{scrape * 1e3:.1f} ms, {scrape / _SCRAPE_SECONDS:.3%}",
        )


def s3(case: Case, scratch: Path) -> Iterator[Line]:
    """A model so small that reading is much of its step."""
    local, remote = (
        inputs.latent_shards(scratch / "latents", case.config, count=8192),
        locate(f"{case.s3}/{uuid.uuid4().hex}"),
    )
    try:
        for file in local.iterdir():
            write_bytes(remote / "latents" / file.name, file.read_bytes())
        rates: dict[str, list[float]] = {"local disk": [], "S3, once staged": []}
        for repeat in range(3):
            for name, (data, out) in zip(rates, ((local, scratch), (remote / "latents", remote)), strict=True):
                with patch.dict(os.environ, TMPDIR=str(scratch)):
                    seconds = _step_seconds(case, data, out / f"run-{repeat}", *_TINY, "--steps", 1500)
                rates[name].append(64 / median(seconds[5:]))
        for name, measured in rates.items():
            yield (
                f"Training from {name}",
                f"{median(measured):,.0f} images/s ({min(measured):,.0f} to {max(measured):,.0f})",
            )
    finally:
        remove_tree(remote)


def answers(case: Case, scratch: Path) -> Iterator[Line]:
    data, first = inputs.latent_shards(scratch / "latents", case.config, count=64), scratch / "runs/0"
    _step_seconds(case, data, first, *_TINY, "--steps", 1)
    (first / METRICS).write_bytes((first / METRICS).read_bytes() * 70_000)  # as after seven million steps
    for number in range(1, 100):
        shutil.copytree(first, scratch / f"runs/{number}", copy_function=os.link)
    commands: dict[str, tuple] = {
        "`dit sweep sweeps/scaling.yaml --dry-run`": ("sweep", _SWEEP, "--dry-run"),
        "`dit train dit-xl2-256 --dry-run`": ("train", "dit-xl2-256", "--data", data, "--dry-run"),
        "`dit status` on 100 runs of 70,000 rows": ("status", scratch / "runs"),
    }
    for name, arguments in commands.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "pipeline", *map(str, arguments)], check=True, capture_output=True)
            seconds.append(time.perf_counter() - start)
        yield name, f"{median(seconds):.1f} s"
