"""What a running job is given: a way to start its ranks."""

import faulthandler
import logging
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from infra.devices import keep_freed_memory
from infra.launch.jobs import Job, Machines
from infra.launch.placement import Placement
from infra.launch.rank import Rank
from infra.storage import s3
from infra.telemetry import gauges
from infra.telemetry.prometheus import Exporter

Work = Callable[[Rank], Any]
_STDERR = 2


@dataclass(frozen=True)
class Watch:
    """What surrounds a rank's work under any launcher."""

    exporter: Exporter | None
    stall_seconds: float
    ends_stalled_ranks: bool
    folder: Path

    @classmethod
    def of(cls, job: Job, placement: Placement) -> Self:
        targets = placement.prometheus_targets
        exporter = (
            Exporter(targets, placement.prometheus_address, job.stage, str(job.out.resolve())) if targets else None
        )
        # Locally nothing would restart a rank, and Ctrl-Z would pass for a hang.
        return cls(exporter, placement.stall_seconds, placement.launcher != "local", Path.cwd())

    def run[Result](self, work: Callable[[Rank], Result], first: int, rank: Rank) -> Result:
        with suppress(OSError):
            os.chdir(self.folder)  # a Ray worker starts in a folder of its own
        if rank.device.type == "cuda":
            torch.cuda.set_device(rank.device)
        else:
            keep_freed_memory()
            logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns that there is no GPU
        s3.be_patient()
        gauges.reset()
        serving = self.exporter.serving(first + rank.index) if self.exporter else nullcontext()
        with serving, _watchdog(self.stall_seconds) if self.ends_stalled_ranks else nullcontext():
            # The watchdog must come first: it shows where a rank hung, and a collective shows only who waited.
            return work(replace(rank, timeout=max(rank.timeout, timedelta(seconds=2 * self.stall_seconds))))


@contextmanager
def _watchdog(stall_seconds: float) -> Iterator[None]:
    """End a process that makes no progress, and show where it hung. faulthandler's timer runs without the GIL."""
    ended = threading.Event()

    def rewind() -> None:
        while not ended.is_set():
            left = max(0.01, stall_seconds - gauges.seconds_since_progress())
            faulthandler.dump_traceback_later(left, exit=True, file=_STDERR)
            ended.wait(stall_seconds / 10)
        faulthandler.cancel_dump_traceback_later()

    thread = threading.Thread(target=rewind, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@dataclass(frozen=True)
class Launcher(ABC):
    """`work` must pickle. The first failure of a rank stops the rest, and is raised to the caller."""

    machines: Machines
    watch: Watch
    part: tuple[int, int] | None
    """(i, n) for task i of a job array, whose n tasks share the pieces of one folder."""

    def run_distributed[Result](self, work: Callable[[Rank], Result]) -> list[Result]:
        """Ranks that join each other. A stop request is passed on, so that they can save."""
        return self._watched(self._start_distributed, work, self.machines.ranks)

    def run_independent[Result](self, work: Callable[[Rank], Result], most: int) -> list[Result]:
        """Ranks that never talk to each other. A stop request ends them."""
        return self._watched(self._start_independent, work, min(most, self.machines.ranks))

    def isolated(self) -> Self:
        """One whose ranks never run in this process, for work that may crash or leave a GPU unusable."""
        return self

    def _watched(self, start: Callable[[Work, int], Any], work: Work, count: int) -> Any:
        try:
            return start(partial(self.watch.run, work, self.part[0] if self.part else 0), count)
        finally:
            if self.watch.exporter:
                self.watch.exporter.withdraw(self.part[0] if self.part else None)

    @abstractmethod
    def _start_distributed(self, work: Work, count: int) -> list: ...

    @abstractmethod
    def _start_independent(self, work: Work, count: int) -> list: ...
