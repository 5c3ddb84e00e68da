"""Runs jobs from this process: whole trees of them locally and under Ray, and a single one in a Slurm batch step."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from infra.background import in_thread
from infra.errors import Fault, Stopped, UserError, explain, is_expected, is_users_mistake
from infra.launch import stop
from infra.launch.jobs import Failures, Job, download_inputs, every, raise_failures
from infra.launch.launcher import Launcher
from infra.telemetry.terminal import say

Start = Callable[[Job], None]
_SECONDS_PER_FILE = 0.25  # limits the polling for files, which on S3 is one request for each
_RETRY_SECONDS, _LAST_TRIES = 60, 3


def run_jobs(jobs: Sequence[Job], launcher: Launcher) -> dict[str, Any]:
    """Return the results by job name. A failure stops only the failed job's followers, and is raised at the end."""
    chain = list(every(jobs))
    if len(jobs) > 1 or any(len(job.followers) > 1 for job in chain) or any(job.needs for job in chain[1:]):
        return _run_concurrently(jobs, launcher)
    return {job.name: _run_with_restarts(job, launcher, None, lambda _: None) for job in chain}


def _run_concurrently(jobs: Sequence[Job], launcher: Launcher) -> dict[str, Any]:
    """Run each job in a thread. A distributed job waits for all its slots, and any other takes those that are free."""
    ready = list(jobs)  # the jobs' threads append to this list, and change nothing else
    started: set[int] = set()
    running: dict[Future, tuple[Job, list[int]]] = {}
    free, ranks = list(range(launcher.capacity)), launcher.machines.ranks
    results: dict[str, Any] = {}
    failures: Failures = []
    with stop.deferred():
        while True:
            for job in sorted({id(job): job for job in ready if id(job) not in started}.values(), key=_priority):
                count = job.ranks_among(ranks) if job.is_distributed else min(ranks, job.piece_count, len(free))
                if stop.is_requested() or not 0 < count <= len(free):
                    break
                say(f"Starting {job.title}.")
                started.add(id(job))
                slots, free = free[:count], free[count:]
                running[in_thread(_run_with_restarts, job, launcher, slots, ready.append)] = job, slots
            if not running:
                break
            for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                job, slots = running.pop(future)
                free = sorted(free + slots)
                if not (error := future.exception()):
                    results[job.name] = future.result()
                    ready.extend(job.followers)
                    continue
                failures.append((job, error))
                if not isinstance(error, Stopped):
                    cause = explain(error) if is_expected(error) else "".join(traceback.format_exception(error))
                    say(f"Failed: {job.title}. {cause}")
        stop.check()
    raise_failures(failures, jobs)
    return results


def _priority(job: Job) -> tuple[bool, bool]:
    """Those that give a result soonest go first, so that scores do not wait for trials that are yet to start."""
    return (True, True) if job.is_distributed else (False, bool(job.followers))


@dataclass
class RestartPolicy:
    """Allows restarts until several in a row have saved nothing new."""

    progress: int = -1
    fruitless: int = 0

    def allows_restart(self, job: Job, most_fruitless: int) -> bool:
        try:
            progress = job.progress()
        except (Fault, UserError, OSError):  # the storage may be what failed
            progress = max(0, self.progress)
        self.fruitless = 0 if progress > self.progress else self.fruitless + 1
        self.progress = progress
        if self.fruitless >= most_fruitless:
            say(f"Giving up on {job.title}: {self.fruitless} restarts in a row made no progress.")
        return self.fruitless < most_fruitless


def _run_with_restarts(job: Job, launcher: Launcher, slots: Sequence[int] | None, start: Start) -> Any:
    """On a cluster, restart the job after a fault, from what it has saved."""
    policy, placement = RestartPolicy(), launcher.placement
    while True:
        try:
            return run_job(job, launcher.for_job(job, slots), start)
        except Exception as error:
            is_final = placement.launcher == "local" or is_users_mistake(error) or stop.is_requested()
            if is_final or not policy.allows_restart(job, placement.fruitless_restarts):
                raise
            say(f"Restarting {job.title} after a fault. {explain(error)}")


def run_job(job: Job, launcher: Launcher, start: Start) -> Any:
    """Plan and run one job. Meanwhile another thread calls `start` for each follower whose file has appeared."""
    stop.check()
    plan = job.plan(launcher.machines)
    download_inputs([job])  # once here, and not on every rank
    awaited = [follower for follower in job.followers if follower.needs]
    ended = threading.Event()

    def start_due() -> list[Job]:
        """Return the followers that were due but could not be started."""
        refused = []
        for follower in list(awaited):
            try:
                if follower.needs and follower.needs.is_file():
                    start(follower)
                    awaited.remove(follower)
            except (Fault, UserError, OSError) as error:  # the job itself must go on, and a later poll tries again
                say(f"Could not start {follower.title}: {error}")
                refused.append(follower)
        return refused

    def poll() -> None:
        pause = 0
        while awaited and not ended.wait(max(1, pause, _SECONDS_PER_FILE * len(awaited))):
            pause = _RETRY_SECONDS if start_due() else 0

    def poll_last_time(retries: int) -> list[Job]:
        with stop.deferred():
            ended.set()
            polling.join()
            for _ in range(retries):
                if not start_due():
                    return []
                time.sleep(_RETRY_SECONDS)
            return start_due()

    (polling := threading.Thread(target=poll, daemon=True)).start()
    try:
        result = plan.carry_out(launcher)
    except BaseException:
        ended.set()
        if not stop.is_requested():  # otherwise time is short, and the job's next start polls again
            poll_last_time(retries=0)
        raise
    if refused := poll_last_time(_LAST_TRIES):
        raise UserError(f"The work is done, but {refused[0].title} could not be started. Run it again.")
    return result
