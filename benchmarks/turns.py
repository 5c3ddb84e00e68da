"""Let the processes of `make gpu-report` compile concurrently, and then use the device one at a time.

Each process holds a shared lock on one file while it warms up, and an exclusive lock while it is profiled and timed. A
hung process would block all the others, so SIGALRM kills it after a timeout. This module does nothing unless the
environment names the lock file.
"""

import faulthandler
import fcntl
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.case import ON_GPU
from infra.compiled import CompiledCode
from infra.devices import default_device, synchronize

LOCK_VARIABLE = "DIT_BENCH_TURNS"
PATIENCE_VARIABLE = "DIT_BENCH_PATIENCE"
"""Names the variable with the warm-up timeout in seconds. The timed part may take half as long."""
_COSTLIEST = 10


class Kernel(NamedTuple):
    name: str
    calls: int
    milliseconds: float
    share: float


costliest: list[Kernel] = []
"""The most expensive kernels in this process's profile."""
_locks: list[IO] = []


def are_taken() -> bool:
    return LOCK_VARIABLE in os.environ


@contextmanager
def preparing(lock: str | None = None) -> Iterator[None]:
    """Hold the shared lock, so that no process is timed until this block exits or calls `take_turn`."""
    if not (lock := lock or os.environ.get(LOCK_VARIABLE)):
        yield
        return
    with Path(lock).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        _locks.append(file)
        _end_after(1)
        yield


def take_turn() -> None:
    if are_taken():
        synchronize(default_device())
        torch.cuda.empty_cache()  # free memory for the processes that are still warming up
        _end_after(0)
        fcntl.flock(_locks[-1], fcntl.LOCK_UN)
        fcntl.flock(_locks[-1], fcntl.LOCK_EX)
        _end_after(0.5)


def _end_after(share_of_the_patience: float) -> None:
    """Set a timeout that dumps the stack and kills the process. Zero cancels it."""
    if PATIENCE_VARIABLE in os.environ:
        faulthandler.register(signal.SIGALRM, file=2, chain=True)
        signal.setitimer(signal.ITIMER_REAL, share_of_the_patience * float(os.environ[PATIENCE_VARIABLE]))


@contextmanager
def profiled() -> Iterator[None]:
    with profile(activities=[ProfilerActivity.CUDA if ON_GPU else ProfilerActivity.CPU]) as profiler:
        yield
        synchronize(default_device())
    events = [(x.self_device_time_total if ON_GPU else x.self_cpu_time_total, x) for x in profiler.key_averages()]
    events = sorted((each for each in events if each[0]), key=lambda each: -each[0])
    total = sum(microseconds for microseconds, _ in events)
    costliest[:] = [Kernel(x.key, x.count, time / 1000, time / total) for time, x in events[:_COSTLIEST]]


@contextmanager
def turn_of_a_command() -> Iterator[None]:
    """Hook `keep`, which stages call after each step or shard: lock after the first one, and profile the second."""
    calls, second, keep = count(1), profiled(), CompiledCode.keep

    def keep_and_count(compiled: CompiledCode) -> None:
        keep(compiled)
        if (call := next(calls)) == 1:
            take_turn()
            second.__enter__()
        elif call == 2:
            second.__exit__(None, None, None)

    with patch.object(CompiledCode, "keep", keep_and_count if are_taken() else keep):
        yield
