"""Runs trees of jobs from this process, each in a thread, for the local and Ray launchers."""

import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from infra.devices import Hardware
from infra.errors import Stopped, explain, is_expected, is_users_mistake
from infra.launch import stop
from infra.launch.followers import carry_out
from infra.launch.jobs import Job, RestartPolicy, every, raise_failures
from infra.launch.launcher import Launcher, Watch
from infra.launch.placement import Placement
from infra.telemetry.terminal import say


class Pool(ABC):
    """Devices for jobs to share. A slot is one rank's worth."""

    capacity: int
    ranks: int
    """The most that one job takes."""

    @abstractmethod
    def likely_hardware(self) -> Hardware:
        """Without waiting for a device."""

    @abstractmethod
    def launcher(self, watch: Watch, slots: Sequence[int] | None) -> Launcher:
        """`slots` is None for a job that has the pool to itself."""


def drive(jobs: Sequence[Job], pool: Pool, placement: Placement) -> dict[str, Any]:
    """The results by job name. A failure stops only the jobs that follow the failed one, and is raised at the end."""
    chain = list(every(jobs))
    if len(jobs) > 1 or any(len(job.followers) > 1 for job in chain) or any(job.needs for job in chain[1:]):
        return _Driver(pool, placement).run(jobs)
    return {job.name: _persist(job, pool, None, placement, lambda _: None) for job in chain}


def _persist(
    job: Job, pool: Pool, slots: Sequence[int] | None, placement: Placement, start: Callable[[Job], None]
) -> Any:
    """On a cluster, a fault starts the job again from what it has saved."""
    patience = RestartPolicy()
    while True:
        try:
            return carry_out(job, pool.launcher(Watch.of(job, placement), slots), start)
        except Exception as error:
            if placement.launcher == "local" or is_users_mistake(error) or stop.is_requested():
                raise
            if not patience.allows_restart(job, placement.fruitless_restarts):
                say(f"Giving up on {job.title}: {patience.fruitless} restarts in a row made no progress.")
                raise
            say(f"Restarting {job.title} after a fault. {explain(error)}")


class _Driver:
    def __init__(self, pool: Pool, placement: Placement) -> None:
        self._pool, self._placement = pool, placement
        self._free = list(range(pool.capacity))
        self._waiting: list[Job] = []
        self._seen: set[int] = set()
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()  # threads change nothing but through this
        self._results: dict[str, Any] = {}
        self._failures: list[tuple[Job, BaseException]] = []

    def run(self, jobs: Sequence[Job]) -> dict[str, Any]:
        for job in jobs:
            self._add(job)
        with stop.deferred():
            while self._start_what_fits():
                with suppress(Empty):
                    self._events.get(timeout=1)()
            stop.check()
        raise_failures(self._failures, len(list(every(jobs))))
        return self._results

    def _add(self, job: Job) -> None:
        if id(job) not in self._seen:
            self._seen.add(id(job))
            self._waiting.append(job)
            # Gangs first, so that training never waits for a score, and then what gives a result soonest.
            self._waiting.sort(key=lambda job: (False, False) if job.is_distributed else (True, bool(job.followers)))

    def _start_what_fits(self) -> bool:
        """Whether any job is running. A gang needs all its slots, and pieces make do with what is free."""
        while self._waiting and not stop.is_requested():
            job, ranks = self._waiting[0], self._pool.ranks
            count = ranks if job.is_distributed else min(ranks, job.piece_count, len(self._free))
            if not 0 < count <= len(self._free):
                break
            slots, self._free = self._free[:count], self._free[count:]
            threading.Thread(target=self._work, args=(self._waiting.pop(0), slots), daemon=True).start()
        return len(self._free) < self._pool.capacity

    def _work(self, job: Job, slots: list[int]) -> None:
        def start(follower: Job) -> None:
            self._events.put(partial(self._add, follower))

        say(f"Starting {job.title}.")
        try:
            result = _persist(job, self._pool, slots, self._placement, start)
        except BaseException as error:
            if not isinstance(error, Stopped):
                say(f"Failed: {job.title}. {explain(error) if is_expected(error) else traceback.format_exc()}")
            self._events.put(partial(self._failures.append, (job, error)))
        else:
            self._events.put(partial(self._results.update, {job.name: result}))
            for follower in job.followers:
                start(follower)
        self._events.put(partial(self._release, slots))

    def _release(self, slots: list[int]) -> None:
        self._free = sorted(self._free + slots)
