"""A job's batch step. It imports PyTorch only once its signal handlers are in place."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from infra.errors import Fault, Stopped, exit_status, explain, is_expected, is_users_mistake
from infra.launch import stop
from infra.launch.driver import RestartPolicy, run_job
from infra.launch.jobs import Job, unfinished
from infra.launch.placement import Placement
from infra.launch.slurm import queue, this_job
from infra.launch.slurm.monitor import write_outcome
from infra.storage import s3
from infra.storage.files import read_json, write_json
from infra.telemetry.terminal import duration, say

SAVING_SECONDS = 300
"""How long before the time limit the ranks are asked to save, but at most a quarter of the limit."""


def supervise(file: Path) -> Any:
    """Run the job that is pickled in `file`. If it does not succeed, the process ends here, requeued or not."""
    folder = file.parent
    s3.wait_out_outages()
    with stop.deferred():
        stop.listen()
        for watcher in (_stop_before_time_limit, _requeue_on_eviction):
            threading.Thread(target=watcher, daemon=True).start()
        job, placement = pickle.loads(file.read_bytes())
    if this_job.restarts():
        say(f"Job {this_job.job_id()} starts again, after requeue {this_job.restarts()}.")
    try:
        result = _run(job, placement, folder)
        stop.request()  # so that a late signal raises nothing
    except BaseException as error:
        asked_to_stop = isinstance(error, Stopped) or stop.is_requested()
        stop.request()
        _end(job, placement, folder, Stopped() if asked_to_stop and not is_users_mistake(error) else error)
    write_outcome(folder, this_job.job_id(), result)
    return result


def _run(job: Job, placement: Placement, folder: Path) -> Any:
    from infra.launch.slurm.allocation import SlurmLauncher
    from infra.launch.slurm.submission import Submitter

    submitter = Submitter(placement)

    def start(follower: Job) -> None:
        for left in unfinished([follower], tell=lambda _: None):
            submitter.submit(left)

    if any(left.name == job.name for left in unfinished([job])):
        return run_job(job, SlurmLauncher.create(job, placement, folder), start)
    for follower in job.followers:
        if follower.needs:
            start(follower)
    return job.stored_result()


def _end(job: Job, placement: Placement, folder: Path, error: BaseException) -> NoReturn:
    """Requeue the job, or record why it failed."""
    if not is_expected(error):
        traceback.print_exception(error)
    try:
        if not is_users_mistake(error) and this_job.state() == "cancelled":
            say("Slurm has cancelled or requeued this job.")
            _exit(exit_status(Stopped()))
        if isinstance(error, Stopped) or (not is_users_mistake(error) and _may_restart(job, placement, folder)):
            say("Requeueing." if isinstance(error, Stopped) else f"Requeueing after a fault. {explain(error)}")
            this_job.requeue(exclude=error.node if isinstance(error, this_job.BadNode) else None)
            _exit(exit_status(error))
        say(f"error: {explain(error)}")
        write_outcome(folder, this_job.job_id(), error=error)
        for follower in job.followers if this_job.array_part() else ():  # Slurm cancels only those of a single job
            queue.ask("scancel", f"--user={os.getuid()}", f"--name={follower.name}")
    except Fault as fault:
        say(f"error: {explain(error)} {fault}")
        with suppress(Fault, OSError):
            write_outcome(folder, this_job.job_id(), error=Fault(f"{explain(error)} {fault}"))
    _exit(exit_status(error))


def _may_restart(job: Job, placement: Placement, folder: Path) -> bool:
    file = folder / f"restarts-{this_job.job_id()}.json"
    try:
        policy = RestartPolicy(**read_json(file, {}))
        allowed = policy.allows_restart(job, placement.fruitless_restarts)
        write_json(file, asdict(policy if allowed else RestartPolicy()))
    except (Fault, OSError):  # this file system may be what failed
        return True
    return allowed


def _exit(status: int) -> NoReturn:
    """Exit at once, because a thread that waits for failed storage would hold up an ordinary exit."""
    sys.stdout.flush()
    os._exit(status)


def _stop_before_time_limit() -> None:
    with suppress(Fault):
        if not this_job.may_requeue():
            say("Warning: this job was submitted without --requeue, so at its time limit it saves and ends.")
    while True:
        try:
            limit, left = this_job.time_limit()
        except (Fault, ValueError):
            time.sleep(10)
            continue
        if not limit or left is None:
            return
        margin = min(SAVING_SECONDS, limit / 4)
        if left <= margin:
            break
        time.sleep(min(left - margin, 600))  # the limit may be changed meanwhile
    say(f"{duration(left)} of the time limit is left, so the job saves.")
    os.kill(os.getpid(), signal.SIGUSR2)


def _requeue_on_eviction() -> None:
    """Once Slurm is ending the job, a kill follows within seconds. So requeue first, and let the ranks save after."""
    while not stop.is_requested():
        time.sleep(0.1)
    while True:
        with suppress(Fault):
            if (state := this_job.state()) == "evicted":
                this_job.requeue()
            if state != "running":
                return
        time.sleep(3)
