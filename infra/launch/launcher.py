"""The interface through which a running job starts its ranks, and the set-up that every rank gets.

Every command imports this module, so it imports PyTorch only inside a rank.
"""

import faulthandler
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from infra.background import in_thread
from infra.launch.placement import Placement
from infra.launch.rank import Rank, Work
from infra.storage import s3
from infra.telemetry import gauges
from infra.telemetry.prometheus import Exporter

if TYPE_CHECKING:
    from infra.devices import Hardware
    from infra.launch.jobs import Job

_STDERR = 2


class Machines(NamedTuple):
    ranks: int
    hardware: "Hardware"


@dataclass(frozen=True, kw_only=True)
class Launcher(ABC):
    """Runs a picklable function on each rank. The first rank to fail stops the others, and its error is raised."""

    placement: Placement
    machines: Machines
    capacity: int = 1
    """How many ranks can run at once, over all jobs. Each takes one slot."""
    slots: Sequence[int] | None = None
    """The slots of this job, or None if no other job runs beside it."""
    part: tuple[int, int] | None = None
    """(i, n) for task i of a Slurm job array, whose n tasks share the pieces of one folder."""
    exporter: Exporter | None = None

    def for_job(self, job: "Job", slots: Sequence[int] | None = None) -> Self:
        targets, address = self.placement.prometheus_targets, self.placement.prometheus_address
        exporter = Exporter(targets, address, job.stage, str(job.out.resolve())) if targets else None
        machines = self.machines._replace(ranks=len(slots) if slots else job.ranks_among(self.machines.ranks))
        return replace(self, machines=machines, slots=slots, exporter=exporter)

    def run_distributed[Result](self, work: Work[Result]) -> list[Result]:
        """Start ranks that can form a process group. A stop request is passed on to them, so that they can save."""
        return self._run(work, self.machines.ranks, distributed=True)

    def run_independent[Result](self, work: Work[Result], most: int) -> list[Result]:
        """Start up to `most` ranks that never communicate. A stop request kills them."""
        return self._run(work, min(most, self.machines.ranks), distributed=False)

    def isolated(self) -> Self:
        """Return a launcher that never runs a rank in this process, for work that may crash or break a GPU."""
        return self

    @abstractmethod
    def _start(self, work: Work, count: int, distributed: bool) -> list: ...

    def _run(self, work: Work, count: int, distributed: bool) -> list:
        try:
            return self._start(partial(self._run_rank, work, Path.cwd()), count, distributed)
        finally:
            if self.exporter:
                self.exporter.remove_targets(self.part[0] if self.part else None)

    def _run_rank(self, work: Work, cwd: Path, rank: Rank) -> object:
        from infra.devices import set_up_device

        with suppress(OSError):
            os.chdir(cwd)  # a Ray worker starts in a folder of its own
        set_up_device(rank.device)
        s3.wait_out_outages()
        gauges.reset()
        first, stall_seconds = self.part[0] if self.part else 0, self.placement.stall_seconds
        serving = self.exporter.serving(first + rank.index) if self.exporter else nullcontext()
        # The local launcher has no watchdog: nothing would restart the rank, and Ctrl-Z would look like a hang.
        with serving, nullcontext() if self.placement.launcher == "local" else _watchdog(stall_seconds):
            # The watchdog must fire first: it shows where a rank hung, while a collective shows only who waited.
            return work(replace(rank, timeout=max(rank.timeout, timedelta(seconds=2 * stall_seconds))))


@contextmanager
def _watchdog(stall_seconds: float) -> Iterator[None]:
    """End a process that makes no progress, and show where it hung. faulthandler's timer runs without the GIL."""
    ended = threading.Event()

    def reset_timer() -> None:
        while not ended.is_set():
            left = max(0.01, stall_seconds - gauges.seconds_since_progress())
            faulthandler.dump_traceback_later(left, exit=True, file=_STDERR)
            ended.wait(stall_seconds / 10)
        faulthandler.cancel_dump_traceback_later()

    timer = in_thread(reset_timer)
    try:
        yield
    finally:
        ended.set()
        timer.result()
