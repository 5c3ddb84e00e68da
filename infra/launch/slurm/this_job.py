"""The Slurm job that this process runs in."""

import os
import re
from contextlib import suppress
from typing import Literal

from infra.errors import Fault
from infra.launch.slurm import queue

_BATCH_STEP_IDS = (None, "-5", str(2**32 - 5))  # the variable is unset before Slurm 26.05
NO_REQUEUE = "Slurm may not requeue this job. To go on, submit it again, with --requeue if the cluster allows that."


class BadNode(Fault):
    """The node that raises this has a broken GPU, so the job's next start excludes it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.node = os.environ["SLURMD_NODENAME"]  # unpickling on another node restores this attribute

    def __str__(self) -> str:
        return f"On {self.node}: {self.args[0]}"


def is_batch_step() -> bool:
    """Return whether this is a batch script. An salloc shell is not on a node, and `srun --pty` is its own step."""
    return "SLURMD_NODENAME" in os.environ and os.environ.get("SLURM_STEP_ID") in _BATCH_STEP_IDS


def job_id() -> str:
    """Name an array's task as ARRAY_TASK, because the last task's own id also names the whole array."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def array_part() -> tuple[int, int] | None:
    if "SLURM_ARRAY_TASK_ID" not in os.environ:
        return None
    return int(os.environ["SLURM_ARRAY_TASK_ID"]), int(os.environ["SLURM_ARRAY_TASK_COUNT"])


def nodes() -> int:
    return int(os.environ["SLURM_JOB_NUM_NODES"])


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def time_limit() -> tuple[int | None, int | None]:
    """Return the time limit and what is left of it, in seconds."""
    limit, left = queue.ask("squeue", "--noheader", f"--jobs={job_id()}", "--format=%l %L").split()
    return queue.seconds(limit), queue.seconds(left)


def state() -> Literal["running", "evicted", "cancelled"]:
    """A job is `evicted` if Slurm is ending it because of its time limit or a preemption.

    A requeue that Slurm or the user has already ordered counts as cancelled: there is nothing to do about either.
    """
    fields = _show_job()
    if fields["JobState"] == "RUNNING":
        return "running"
    evicted = fields["Reason"] == "TimeLimit" or fields.get("PreemptTime", "None") != "None"
    if evicted and int(fields["Restarts"]) == restarts() and not queue.accounted_state(job_id()).startswith("CANCEL"):
        return "evicted"
    return "cancelled"


def may_requeue() -> bool:
    return _show_job().get("Requeue") != "0"


def _show_job() -> dict[str, str]:
    described = queue.ask("scontrol", "--oneliner", "show", "job", job_id(), waits=queue.OUTAGE_WAITS_SECONDS)
    return dict(re.findall(r"\b(JobState|Reason|PreemptTime|Requeue|Restarts)=(\S+)", described))


def requeue(exclude: str | None = None) -> None:
    if not may_requeue():  # that refusal would otherwise be taken for an outage, and waited out on idle GPUs
        raise Fault(NO_REQUEUE)
    queue.ask("scontrol", "requeue", job_id(), waits=queue.OUTAGE_WAITS_SECONDS)
    if exclude:  # otherwise the job would get the node that it has just freed
        with suppress(Fault):  # Slurm refuses if too few nodes would be left
            excluded = queue.ask("squeue", "--noheader", f"--jobs={job_id()}", "--format=%x")
            nodes = ",".join(filter(None, (excluded, exclude)))
            queue.ask("scontrol", "update", f"JobId={job_id()}", f"ExcNodeList={nodes}", waits=(1,))
