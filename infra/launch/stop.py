"""Handles the signals that ask a process to stop: TERM, USR2 and Ctrl-C. USR1 is left to NCCL, which uses it.

The first request raises `Stopped` at once, unless the process has something to save and has `deferred` it.
Later ones change nothing, except that a second Ctrl-C ends the process without saving.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from infra.errors import Stopped

SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT)

# These are lists because a signal handler may take no lock.
_received: list[int] = []
_deferrals: list[None] = []


def listen() -> None:
    for number in SIGNALS:
        signal.signal(number, _handle)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


@contextmanager
def listening() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        listen()
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        _received.clear()


def hold_back() -> None:
    """Keep signals pending, even across an exec, until the next `listen`."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


@contextmanager
def deferred() -> Iterator[None]:
    """Within this block, a stop request raises nothing. The caller polls `is_requested` or `check`."""
    _deferrals.append(None)
    try:
        yield
    finally:
        _deferrals.pop()


def request() -> None:
    """Record a stop request that did not come as a signal."""
    _received.append(signal.SIGUSR2)


def is_requested() -> bool:
    return bool(_received)


def was_interrupted() -> bool:
    return signal.SIGINT in _received


def check() -> None:
    if _received:
        raise Stopped


def _handle(number: int, frame: Any) -> None:
    if number == signal.SIGINT and was_interrupted():
        raise KeyboardInterrupt
    _received.append(number)
    if len(_received) == 1 and not _deferrals:
        raise Stopped
    if number == signal.SIGINT:
        os.write(2, b"Saving before stopping. Ctrl-C again stops at once.\n")  # print is not safe in a handler
