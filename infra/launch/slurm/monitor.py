"""Waits for submitted jobs, shows their logs, and reads their outcomes. The jobs run on without it."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.errors import Fault, Stopped, UserError, explain, is_users_mistake
from infra.launch.jobs import Failures, Job, every
from infra.launch.slurm import queue
from infra.storage.files import read_json, write_json
from infra.telemetry.terminal import say

SUBMITTED = "submitted.json"
"""This file in a job's folder holds the ids of its latest submission."""
_LONGEST_POLL_SECONDS = 30
_NFS_CACHE_SECONDS = 60


def write_outcome(folder: Path, job_id: str, result: Any = None, error: BaseException | None = None) -> None:
    failure = {"error": explain(error), "users_mistake": is_users_mistake(error)} if error else {}
    write_json(folder / f"outcome-{job_id}.json", {"result": result} | failure)


def _read_outcome(folder: Path, job_id: str) -> Any:
    """Return the result of a Slurm job that has ended, or raise its error."""
    deadline = time.monotonic() + _NFS_CACHE_SECONDS
    while (outcome := read_json(folder / f"outcome-{job_id}.json", None)) is None:
        state = queue.accounted_state(job_id)
        if state.startswith(("CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF")) or time.monotonic() > deadline:
            raise Fault(f"Job {job_id} ended without a result ({state or 'killed'}). Its log is in {folder}.")
        time.sleep(1)
    if "error" in outcome:
        raise (UserError if outcome["users_mistake"] else Fault)(outcome["error"])
    return outcome["result"]


class JobMonitor:
    """Create it before submitting, because it shows only what is added to the logs from then on."""

    def __init__(self, jobs: Sequence[Job], folder: Path) -> None:
        self._jobs, self._folder = {job.name: job for job in every(jobs)}, folder
        self._shown = {log: log.stat().st_size for name in self._jobs for log in self._logs(name)}
        self._states: dict[str, str] = {}
        self._ids: set[str] = set()

    def wait(self) -> None:
        say("Waiting. The jobs go on if you press Ctrl-C or log out; the same command then waits again.")
        start = time.monotonic()
        try:
            while self._poll():
                time.sleep(min(_LONGEST_POLL_SECONDS, 1 + (time.monotonic() - start) / 60))
        except Stopped:
            say(f"The jobs are still queued or running. To stop them: scancel {' '.join(sorted(self._ids))}")
            raise

    def results(self, jobs: Iterable[Job], failures: Failures) -> dict[str, Any]:
        """Return the results by job name, and add to `failures`. The followers of a failed job are skipped."""
        results: dict[str, Any] = {}
        for job in jobs:
            folder = self._folder / job.name
            try:
                if not (ids := read_json(folder / SUBMITTED, [])) and not job.finished():
                    raise Fault("It was never submitted. The log of the job before it says why.")
                results[job.name] = [_read_outcome(folder, job_id) for job_id in ids][-1] if ids else None
            except Exception as error:
                failures.append((job, error))
            else:
                results |= self.results(job.followers, failures)
        return results

    def _poll(self) -> bool:
        """Return whether any job is left. A job is still queued while it submits its followers, so there is no gap."""
        try:
            active = {name: tasks for name, tasks in queue.my_jobs().items() if name in self._jobs}
        except Fault:  # the controller is busy or restarting
            return True
        self._ids = {task.id for tasks in active.values() for task in tasks}
        for name, job in self._jobs.items():
            self._show_new_lines(name, f"[{job.title}] " if len(self._jobs) > 1 else "")
            if tasks := active.get(name):
                pending = all(task.state == "PENDING" for task in tasks)
                state = f"pending ({tasks[0].reason})" if pending else "running"
                if state != self._states.get(name) and state != "pending (None)":
                    say(f"Job {tasks[0].id}, to {job.title}, is {state}.")
                self._states[name] = state
        return bool(active)

    def _show_new_lines(self, name: str, prefix: str) -> None:
        for log in self._logs(name):
            with suppress(OSError), log.open("rb") as stream:
                stream.seek(self._shown.get(log, 0))
                whole_lines = b"".join(stream.read().rpartition(b"\n")[:2])
                self._shown[log] = self._shown.get(log, 0) + len(whole_lines)
                for line in whole_lines.decode(errors="replace").splitlines():
                    if not line.startswith("submitit "):
                        say(prefix + line)

    def _logs(self, name: str) -> list[Path]:
        return sorted((self._folder / name).glob("*_log.out"))
