"""Waiting for submitted jobs, and showing their logs. The jobs do not depend on this."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.errors import Fault, Stopped
from infra.launch.jobs import Job, every
from infra.launch.slurm import queue
from infra.launch.slurm.records import SUBMITTED, read_outcome
from infra.storage.files import read_json
from infra.telemetry.terminal import say

_LONGEST_POLL_SECONDS = 30
_NFS_CACHE_SECONDS = 60


class Following:
    """Make it before submitting: it shows only what the logs gain from then on."""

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

    def outcomes(self, jobs: Iterable[Job]) -> tuple[dict[str, Any], list[tuple[Job, BaseException]]]:
        results: dict[str, Any] = {}
        failures: list[tuple[Job, BaseException]] = []
        for job in jobs:
            try:
                results[job.name] = self._outcome(job)
            except Exception as error:
                failures.append((job, error))
            else:
                later_results, later_failures = self.outcomes(job.followers)
                results |= later_results
                failures += later_failures
        return results, failures

    def _poll(self) -> bool:
        """Whether any job is left. One that submits others is still in the queue when it does, so there is no gap."""
        try:
            active = {name: tasks for name, tasks in queue.my_jobs().items() if name in self._jobs}
        except Fault:  # the controller is busy or restarting
            return True
        self._ids = {task.id for tasks in active.values() for task in tasks}
        for name, job in self._jobs.items():
            self._relay(name, f"[{job.title}] " if len(self._jobs) > 1 else "")
            if tasks := active.get(name):
                pending = all(task.state == "PENDING" for task in tasks)
                state = f"pending ({tasks[0].reason})" if pending else "running"
                if state != self._states.get(name) and state != "pending (None)":
                    say(f"Job {tasks[0].id}, to {job.title}, is {state}.")
                self._states[name] = state
        return bool(active)

    def _relay(self, name: str, prefix: str) -> None:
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

    def _outcome(self, job: Job) -> Any:
        folder, result = self._folder / job.name, None
        if not (ids := read_json(folder / SUBMITTED, [])) and not job.finished():
            raise Fault("It was never submitted. The log of the job before it says why.")
        for job_id in ids:
            deadline = time.monotonic() + _NFS_CACHE_SECONDS
            while (outcome := read_outcome(folder, job_id)) is None:
                state = queue.accounted_state(job_id)
                if state.startswith(("CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF")) or time.monotonic() > deadline:
                    raise Fault(f"Job {job_id} ended without a result ({state or 'killed'}). Its log is in {folder}.")
                time.sleep(1)
            result, error = outcome
            if error:
                raise error
        return result
