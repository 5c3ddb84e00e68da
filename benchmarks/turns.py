"""For `make gpu-report`: many processes compile side by side, and then have the device to themselves, one at a time.

Each holds a shared lock on one file while it prepares, and an exclusive one while it is profiled and timed.
One that hangs would keep all the others waiting, so an alarm ends it.
Without that file's name in the environment, nothing here does anything.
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
"""The seconds that a process may take to prepare. Its turn may take half as long."""
_COSTLIEST = 10


class Kernel(NamedTuple):
    name: str
    calls: int
    milliseconds: float
    share: float


costliest: list[Kernel] = []
"""Of this process's profile."""
_locks: list[IO] = []


def are_taken() -> bool:
    return LOCK_VARIABLE in os.environ


@contextmanager
def preparing(lock: str | None = None) -> Iterator[None]:
    """Nobody is timed until this ends, or calls `take_turn`."""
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
        torch.cuda.empty_cache()  # for those that are still preparing
        _end_after(0)
        fcntl.flock(_locks[-1], fcntl.LOCK_UN)
        fcntl.flock(_locks[-1], fcntl.LOCK_EX)
        _end_after(0.5)


def _end_after(share_of_the_patience: float) -> None:
    """Zero is never. The alarm first shows where the process hung."""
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
    """A stage calls `keep` after each step or shard. Its turn starts after the first, and the second is profiled."""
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
