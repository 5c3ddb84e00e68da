"""Where each run stands."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from infra.background import ahead
from infra.errors import Fault, UserError
from infra.launch.jobs import folder_tag
from infra.launch.slurm import queue
from infra.storage import lease
from infra.telemetry.metrics import last_metrics
from infra.telemetry.terminal import duration, table
from pipeline.manifests import MANIFEST
from pipeline.results.runs import Run
from pipeline.results.scores import newest_scores
from pipeline.results.state import read_state

_QUEUE_TIMEOUT_SECONDS = 2


class Status(NamedTuple):
    name: str
    state: str
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    rate: float | None = None
    """Images or tokens a second."""
    seconds_left: float | None = None
    score: dict[str, Any] | None = None
    error: str | None = None
    unit: str = "images"


def read_statuses(runs: Sequence[Run], *, ask_slurm: bool = True) -> list[Status]:
    return list(ahead(partial(_status, _in_queue() if ask_slurm else set()), runs, threads=16, depth=32))


def _in_queue() -> set[str]:
    """The ids of this user's Slurm jobs, and the tags of the folders that they write."""
    if shutil.which("squeue"):
        with suppress(Fault):
            jobs = queue.my_jobs(_QUEUE_TIMEOUT_SECONDS)
            return {tasks[0].id for tasks in jobs.values()} | {tag for name in jobs for tag in name.split(".")[1:2]}
    return set()


def _status(in_queue: set[str], run: Run) -> Status:
    try:
        return _read(in_queue, run)
    except (UserError, ValueError, KeyError) as error:  # one damaged folder must not hide the others
        return Status(run.name, "unreadable", error=str(error))


def _read(in_queue: set[str], run: Run) -> Status:
    is_queued = folder_tag("train", run.folder) in in_queue
    if run.settings is None:
        return Status(run.name, "queued" if is_queued else "not started")
    row, error = last_metrics(run.folder), None
    if (run.folder / MANIFEST).is_file():
        state = "queued" if is_queued else "done"
    elif lease.seems_held(run.folder):
        state = "running"
    else:
        attempt = read_state(run.folder)
        error = attempt.error if attempt else None
        state = (
            "queued" if is_queued or (attempt and attempt.slurm_job in in_queue) else "failed" if error else "stopped"
        )
    score = next(
        (
            {"metric": score.title(score.metric), "value": score.value, "step": score.step}
            for score in newest_scores(run.samples_homes)
        ),
        None,
    )
    left = None if state == "done" else row.get("seconds_left")
    unit = "tokens" if "objective" in run.settings else "images"
    steps, rate = run.settings["train"]["steps"], row.get(f"{unit}_per_second")
    return Status(run.name, state, row.get("step", 0), steps, row.get("loss"), rate, left, score, error, unit)


def status_table(statuses: Sequence[Status]) -> str:
    rows = [("run", "state", "step", "loss", "rate", "time left", "last score")]
    rows += [
        (
            status.name,
            status.state,
            f"{status.step:,}/{status.steps:,}" if status.steps else "",
            f"{status.loss:.4f}" if status.loss is not None else "",
            f"{status.rate:,.1f} {status.unit}/s" if status.rate else "",
            duration(status.seconds_left) if status.seconds_left else "",
            "{metric} {value:.2f} at {step:,}".format(**status.score) if status.score else "",
        )
        for status in statuses
    ]
    errors = [(f"{status.name}:", " ".join(status.error.split())) for status in statuses if status.error]
    return table(rows, "<<>>>><") + (f"\n\n{table(errors, '<<')}" if errors else "")
