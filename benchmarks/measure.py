"""How a measurement is taken. Each side runs in a new process, with the same allocator settings."""

import multiprocessing
import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from benchmarks.case import ON_GPU
from infra.devices import default_device, has_fast_bf16, keep_freed_memory, matmul_flops, synchronize
from pipeline.cli.main import main

REPEATS = 3


class Measured(NamedTuple):
    result: Any
    seconds: float
    """Of the call, which includes what it imports beyond PyTorch."""
    peak_bytes: int
    """Reserved on the GPU, as graphs hold memory that counts as free; or else of the process."""


class Side(NamedTuple):
    rate: float
    peak_bytes: int


class Row(NamedTuple):
    work: str
    ours: Side
    baseline: Side
    ceiling: float | None = None


def rate(work: Callable[[], Any], items: float) -> float:
    """Items a second: the median of a few runs, after one that warms up."""
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        synchronize(default_device())
        seconds.append(time.perf_counter() - start)
    return items / median(seconds[1:])


def isolated(function: Callable[..., Any], *arguments: Any, **environment: str) -> Measured:
    context = multiprocessing.get_context("spawn")
    with patch.dict(os.environ, THP_MEM_ALLOC_ENABLE="1", **environment), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, function, *arguments).result()


def _measure(function: Callable[..., Any], *arguments: Any) -> Measured:
    if not ON_GPU:
        keep_freed_memory()
    os.dup2(2, 1)  # stdout is for the tables
    start, result = time.perf_counter(), function(*arguments)
    # Not getrusage, whose peak is inherited from the parent.
    (kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    peak = torch.cuda.max_memory_reserved() if ON_GPU else 1024 * int(kilobytes)
    return Measured(result, time.perf_counter() - start, peak)


def steady(function: Callable[..., float], *arguments: Any, **environment: str) -> Side:
    """Of a function that gives its own rate."""
    measured = isolated(function, *arguments, **environment)
    return Side(measured.result, measured.peak_bytes)


def whole(measured: Measured, items: float) -> Side:
    return Side(items / measured.seconds, measured.peak_bytes)


def run_dit(*arguments: object, **environment: str) -> Measured:
    return isolated(dit_here, *map(str, arguments), **environment)


def dit_here(*arguments: str) -> None:
    if status := main([*arguments, "--launcher=local", "--ranks-per-node=1"]):
        raise SystemExit(status)


def shard_to_shard(measured: Measured, folder: Path, items_in_a_shard: float) -> Side:
    """From the first shard's end to the last's, which leaves out start-up and compiling."""
    times = [file.stat().st_mtime for file in sorted(folder.glob("*.tar"))]
    return Side(items_in_a_shard * (len(times) - 1) / (times[-1] - times[0]), measured.peak_bytes)


def ceiling(gflops: float, *, fp32: bool = False) -> float:
    """Items a second, if each item's multiply-adds ran at the measured rate of large products in bf16 or fp32."""
    return _flops(torch.float32 if fp32 or not has_fast_bf16(default_device()) else torch.bfloat16) / (2e9 * gflops)


@cache
def _flops(dtype: torch.dtype) -> float:
    return isolated(matmul_flops, default_device(), dtype).result


def autocast() -> torch.autocast:
    torch.backends.cuda.matmul.allow_tf32 = True
    return torch.autocast(default_device().type, torch.bfloat16, enabled=has_fast_bf16(default_device()))
