"""Timing helpers. Our code and the baseline each run in a new process, with the same allocator settings."""

import multiprocessing
import os
import re
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks import turns
from benchmarks.case import ON_GPU
from infra.devices import default_device, has_fast_bf16, keep_freed_memory, matmul_flops, synchronize
from infra.launch import local
from pipeline.cli.main import main

REPEATS = 3
WARM_SHARDS = 2
_starting = threading.Lock()
HEADING = "| Work, a second | Ours | Baseline | Ratio | Ceiling | Peak GB, ours / baseline |\n|---" + "|--:" * 5 + "|"


class Measured(NamedTuple):
    result: Any
    seconds: float
    """The duration of the call, including anything that it imports besides PyTorch."""
    peak_bytes: int
    """Peak reserved GPU memory, since CUDA graphs hold memory that counts as free. On a CPU, the peak RSS."""
    kernels: tuple[turns.Kernel, ...]


class Side(NamedTuple):
    rate: float
    peak_bytes: int
    kernels: tuple[turns.Kernel, ...] = ()
    failure: str = ""


class Row(NamedTuple):
    work: str
    ours: Side
    baseline: Side
    ceiling: float | None = None


def cells(row: Row) -> str:
    work, ours, baseline, ceiling = row
    rates = ["" if x is None else f"{x:,.0f}" if x >= 100 else f"{x:#.3g}" for x in (ours.rate, baseline.rate, ceiling)]
    memory = f"{ours.peak_bytes / 1e9:.1f} / {baseline.peak_bytes / 1e9:.1f}"
    return f"| {work} | {rates[0]} | {rates[1]} | {ours.rate / baseline.rate:.2f}x | {rates[2]} | {memory} |"


def both(ours: Callable[[], Side], baseline: Callable[[], Side]) -> tuple[Side, Side]:
    """Measure both sides. Under `make gpu-report` they warm up concurrently, and one may fail without the other."""
    if not turns.are_taken():
        return ours(), baseline()

    def attempt(side: Callable[[], Side]) -> Side:
        try:
            return side()
        except (Exception, SystemExit):
            traceback.print_exc()
            return Side(float("nan"), 0, failure=traceback.format_exc())

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(attempt, (ours, baseline))
    return first, second


def rate(work: Callable[[], Any], items: float) -> float:
    """Return items per second, as the median of a few runs after one warm-up run."""
    work()
    if turns.are_taken():
        turns.take_turn()
        with turns.profiled():
            work()
    synchronize(default_device())
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        synchronize(default_device())
        seconds.append(time.perf_counter() - start)
    return items / median(seconds)


def isolated(function: Callable[..., Any], *arguments: Any, **environment: str) -> Measured:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        with _starting, patch.dict(os.environ, THP_MEM_ALLOC_ENABLE="1", **environment):
            measuring = pool.submit(_measure, function, *arguments)
        return measuring.result()


def _measure(function: Callable[..., Any], *arguments: Any) -> Measured:
    if not ON_GPU:
        keep_freed_memory()
    os.dup2(2, 1)  # keep stdout for the result tables
    with turns.preparing(), turns.turn_of_a_command():
        start, result = time.perf_counter(), function(*arguments)
    # getrusage would report a peak that is inherited from the parent process.
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    peak = torch.cuda.max_memory_reserved() if ON_GPU else 1024 * int(kilobytes)
    return Measured(result, time.perf_counter() - start, peak, tuple(turns.costliest))


def steady(function: Callable[..., float], *arguments: Any, **environment: str) -> Side:
    """Run a function that measures and returns its own throughput, in a new process."""
    measured = isolated(function, *arguments, **environment)
    return Side(measured.result, measured.peak_bytes, measured.kernels)


def whole(measured: Measured, items: float) -> Side:
    return Side(items / measured.seconds, measured.peak_bytes)


def run_dit(*arguments: object, **environment: str) -> Measured:
    return isolated(dit_here, *map(str, arguments), **environment)


def dit_here(*arguments: str) -> None:
    local.IN_THIS_PROCESS.add("cuda")  # run the rank in this process, where memory and kernels are measured
    if status := main([*arguments, "--launcher=local", "--ranks-per-node=1"]):
        raise SystemExit(status)


def shard_to_shard(measured: Measured, folder: Path, items_in_a_shard: float) -> Side:
    """Measure throughput from the last warm-up shard to the last shard, which excludes start-up and compilation."""
    times = [file.stat().st_mtime for file in sorted(folder.glob("*.tar"))[WARM_SHARDS - 1 :]]
    return Side(items_in_a_shard * (len(times) - 1) / (times[-1] - times[0]), measured.peak_bytes, measured.kernels)


def ceiling(gflops: float, *, fp32: bool = False) -> float:
    """Return the items per second that `gflops` of multiply-adds would allow at the measured peak matmul rate."""
    return _flops(torch.float32 if fp32 or not has_fast_bf16(default_device()) else torch.bfloat16) / (2e9 * gflops)


@cache
def _flops(dtype: torch.dtype) -> float:
    return isolated(_flops_in_turn, dtype).result


def _flops_in_turn(dtype: torch.dtype) -> float:
    turns.take_turn()
    return matmul_flops(default_device(), dtype)


def autocast() -> torch.autocast:
    torch.backends.cuda.matmul.allow_tf32 = True
    return torch.autocast(default_device().type, torch.bfloat16, enabled=has_fast_bf16(default_device()))
