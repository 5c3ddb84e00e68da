"""Carrying out one job, and handing on each follower as the file that it needs appears."""

import threading
import time
from collections.abc import Callable
from typing import Any

from infra.errors import Fault, UserError
from infra.launch import stop
from infra.launch.jobs import Job, fetch
from infra.launch.launcher import Launcher
from infra.telemetry.terminal import say

_SECONDS_PER_FILE = 0.25  # the pace of looking, which on S3 is a request for each file
_RETRY_SECONDS, _LAST_TRIES = 60, 3


def carry_out(job: Job, launcher: Launcher, start: Callable[[Job], None]) -> Any:
    """`start` is called, from another thread, at most once for each follower that needs a file."""
    stop.check()
    plan = job.plan(launcher.machines)
    fetch([job])  # once here, and not by every rank
    awaited = [follower for follower in job.followers if follower.needs]
    if not awaited:
        return plan.carry_out(launcher)
    ended = threading.Event()

    def look() -> list[Job]:
        """Gives those that were due, but could not be started."""
        refused = []
        for follower in list(awaited):
            try:
                if follower.needs and follower.needs.is_file():
                    start(follower)
                    awaited.remove(follower)
            except (Fault, UserError, OSError) as error:  # the job itself must go on, and a later look tries again
                say(f"Could not start {follower.title}: {error}")
                refused.append(follower)
        return refused

    def keep_looking() -> None:
        pause = 0
        while awaited and not ended.wait(max(1, pause, _SECONDS_PER_FILE * len(awaited))):
            pause = _RETRY_SECONDS if look() else 0

    thread = threading.Thread(target=keep_looking, daemon=True)
    thread.start()
    succeeded = False
    try:
        result = plan.carry_out(launcher)
        succeeded = True
        return result
    finally:
        ended.set()
        if succeeded or not stop.is_requested():  # else time is short, and the next start looks again
            with stop.deferred():
                thread.join()
                refused = look()
                for _ in range(_LAST_TRIES if succeeded else 0):
                    if refused:
                        time.sleep(_RETRY_SECONDS)
                        refused = look()
                if refused and succeeded:
                    raise UserError(f"The work is done, but {refused[0].title} could not be started. Run it again.")
