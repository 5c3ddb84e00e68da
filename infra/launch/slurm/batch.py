"""A job's batch step. Its signal handlers are in place before torch is imported, so nothing here imports that."""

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
from infra.launch.jobs import Job, RestartPolicy, unfinished
from infra.launch.placement import Placement
from infra.launch.slurm import queue, this_job
from infra.launch.slurm.records import write_outcome
from infra.storage import s3
from infra.storage.files import read_json, write_json
from infra.telemetry.terminal import duration, say

SAVING_SECONDS = 300
"""How long before the time limit the ranks are asked to save, but at most a quarter of the limit."""


def supervise(file: Path) -> Any:
    """Run the job that is pickled in `file`. If it does not succeed, the process ends here, requeued or not."""
    folder = file.parent
    s3.be_patient()
    with stop.deferred():
        stop.listen()
        for minder in (_mind_the_clock, _mind_eviction):
            threading.Thread(target=minder, daemon=True).start()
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
    from infra.launch.followers import carry_out
    from infra.launch.slurm.allocation import allocate
    from infra.launch.slurm.submission import Submitter

    submitter = Submitter(placement)

    def start(follower: Job) -> None:
        for left in unfinished([follower], tell=lambda _: None):
            submitter.submit(left)

    if not any(left.name == job.name for left in unfinished([job])):
        for follower in job.followers:
            if follower.needs:
                start(follower)
        return job.stored_result()
    return carry_out(job, allocate(job, placement, folder), start)


def _end(job: Job, placement: Placement, folder: Path, error: BaseException) -> NoReturn:
    if not is_expected(error):
        traceback.print_exception(error)
    try:
        if not is_users_mistake(error) and this_job.fate() == "cancelled":
            say("Slurm has cancelled or requeued this job.")
            _exit(exit_status(Stopped()))
        if isinstance(error, Stopped) or (not is_users_mistake(error) and _has_patience(job, placement, folder)):
            say("Requeueing." if isinstance(error, Stopped) else f"Requeueing after a fault. {explain(error)}")
            this_job.requeue(avoiding=error.args[1] if isinstance(error, this_job.BadNode) else None)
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


def _has_patience(job: Job, placement: Placement, folder: Path) -> bool:
    file = folder / f"restarts-{this_job.job_id()}.json"
    try:
        patience = RestartPolicy(**read_json(file, {}))
        allowed = patience.allows_restart(job, placement.fruitless_restarts)
        write_json(file, asdict(patience if allowed else RestartPolicy()))
    except (Fault, OSError):  # this file system may be what failed
        return True
    if not allowed:
        say(f"Giving up: {patience.fruitless} restarts in a row made no progress.")
    return allowed


def _exit(status: int) -> NoReturn:
    """At once: a thread that waits for failed storage would hold up an ordinary exit."""
    sys.stdout.flush()
    os._exit(status)


def _mind_the_clock() -> None:
    with suppress(Fault):
        if not this_job.may_requeue():
            say("Warning: this job was submitted without --requeue, so at its time limit it saves and ends.")
    while True:
        try:
            limit, left = this_job.clock()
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


def _mind_eviction() -> None:
    """Once Slurm is ending the job, a kill follows within seconds. So requeue first, and let the ranks save after."""
    while not stop.is_requested():
        time.sleep(0.1)
    while True:
        with suppress(Fault):
            if (fate := this_job.fate()) == "evicted":
                this_job.requeue()
            if fate != "running":
                return
        time.sleep(3)
