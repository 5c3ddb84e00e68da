"""Read and format the status of each run."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from dit.weights.native import checkpoints
from infra.background import prefetch
from infra.errors import Fault, UserError
from infra.launch.jobs import folder_tag
from infra.launch.slurm import queue
from infra.storage import lease
from infra.telemetry.metrics import last_metrics
from infra.telemetry.terminal import duration, table
from pipeline.folders.manifests import MANIFEST
from pipeline.results.runs import Run
from pipeline.results.scores import newest_scores, scores_of
from pipeline.results.state import read_state

Queue = dict[str, list[queue.Queued]]
_QUEUE_TIMEOUT_SECONDS = 2
_SLURM_STATES = {"PENDING": "queued", "CONFIGURING": "queued", "RUNNING": "running"}


class Status(NamedTuple):
    name: str
    state: str
    step: int = 0
    steps: int | None = None
    loss: float | None = None
    rate: float | None = None
    """The throughput, in images or tokens per second."""
    seconds_left: float | None = None
    score: dict[str, Any] | None = None
    error: str | None = None
    unit: str = "images"
    unscored: int = 0
    """The number of evaluations that are due but have no score, because they are running, failed or were cancelled."""
    slurm_job: str | None = None


def read_statuses(runs: Sequence[Run], jobs: Queue) -> list[Status]:
    in_queue = {tasks[0].id for tasks in jobs.values()} | {tag for name in jobs for tag in name.split(".")[1:2]}
    return list(prefetch(partial(_status, in_queue), runs, threads=16, depth=32))


def slurm_queue() -> Queue:
    if shutil.which("squeue"):
        with suppress(Fault):
            return queue.my_jobs(_QUEUE_TIMEOUT_SECONDS)
    return {}


def not_yet_runs(jobs: Queue, runs: Sequence[Run], statuses: Sequence[Status]) -> list[Status]:
    """List the Slurm training jobs that have no run folder yet. It appears some seconds after a job first starts."""
    tags, known = {folder_tag("train", run.folder) for run in runs}, {status.slurm_job for status in statuses}
    return [
        Status(f"{name.partition('.')[0]} (job {task.id})", _SLURM_STATES[task.state], slurm_job=task.id)
        for name, tasks in jobs.items()
        for task in tasks
        if name.startswith("train-")
        and task.state in _SLURM_STATES
        and task.id not in known
        and tags.isdisjoint(name.split("."))
    ]


def _status(in_queue: set[str], run: Run) -> Status:
    try:
        return _read(in_queue, run)
    except (UserError, ValueError, KeyError) as error:  # one damaged folder must not hide the others
        return Status(run.name, "unreadable", error=str(error))


def _read(in_queue: set[str], run: Run) -> Status:
    is_queued = folder_tag("train", run.folder) in in_queue
    if run.settings is None:
        return Status(run.name, "queued" if is_queued else "not started")
    row, error, attempt = last_metrics(run.folder), None, None
    if (run.folder / MANIFEST).is_file():
        state = "queued" if is_queued else "done"
        if row.get("step", 0) > max(checkpoints(run.folder), default=0):
            error = "Its last checkpoint is gone."
    elif lease.seems_held(run.folder):
        state, attempt = "running", read_state(run.folder)
    else:
        attempt = read_state(run.folder)
        error = attempt.error if attempt else None
        state = (
            "queued" if is_queued or (attempt and attempt.slurm_job in in_queue) else "failed" if error else "stopped"
        )
    score = next(
        (
            {"metric": score.title(score.metric), "value": score.value, "step": score.step, "against": score.against}
            for score in newest_scores(run.folder, run.samples_homes)
        ),
        None,
    )
    left = row.get("seconds_left") if state in ("running", "queued") else None
    unit = "tokens" if "objective" in run.settings else "images"
    steps, rate = run.settings["train"]["steps"], row.get(f"{unit}_per_second")
    step = row.get("step", 0) if state in ("running", "done") else max(checkpoints(run.folder), default=0)
    job = attempt.slurm_job if attempt else None
    return Status(
        run.name, state, step, steps, row.get("loss"), rate, left, score, error, unit, _unscored(run, step), job
    )


def _unscored(run: Run, step: int) -> int:
    assert run.settings
    train = run.settings["train"]
    period = train.get("score_every")
    own = (f"step-{due:08d}" for due in {*range(period, train["steps"], period), train["steps"]}) if period else ()
    due = [name for name in run.evaluations or own if int(name.split("-")[1]) <= step]
    return sum(not any(scores_of(run.folder, home / name) for home in run.samples_homes) for name in due)


def score_form(statuses: Sequence[Status]) -> str:
    """Return the format string for scores. It names the reference or scorer if runs differ in it for one metric."""
    kinds = {(each.score["metric"], each.score["against"][-8:]) for each in statuses if each.score}
    return "{metric} {value:.2f} at {step:,}" + " against {against}" * (len(kinds) > len(dict(kinds)))


def status_table(statuses: Sequence[Status]) -> str:
    rows = [("run", "state", "step", "loss", "rate", "time left", "last score", "")]
    rows += [
        (
            status.name,
            status.state,
            f"{status.step:,}/{status.steps:,}" if status.steps else "",
            f"{status.loss:.4f}" if status.loss is not None else "",
            f"{status.rate:,.1f} {status.unit}/s" if status.rate else "",
            duration(status.seconds_left) if status.seconds_left else "",
            score_form(statuses).format(**status.score) if status.score else "",
            f"{status.unscored} due without a score" if status.unscored else "",
        )
        for status in statuses
    ]
    errors = [(f"{status.name}:", " ".join(status.error.split())) for status in statuses if status.error]
    return table(rows, "<<>>>><<") + (f"\n\n{table(errors, '<<')}" if errors else "")
