"""The Slurm job that this process runs in."""

import os
import re
from contextlib import suppress

from infra.errors import Fault
from infra.launch.slurm import queue


class BadNode(Fault):
    """Its arguments are the message and the node."""

    def __str__(self) -> str:
        return f"On {self.args[1]}: {self.args[0]}"


def is_batch_step() -> bool:
    """True in a batch script. An salloc shell is not on the nodes, and `srun --pty` is a step of its own."""
    return "SLURMD_NODENAME" in os.environ and "SLURM_STEP_ID" not in os.environ


def job_id() -> str:
    """An array's last task has the number of the whole array, so only this form names one task."""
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


def clock() -> tuple[int | None, int | None]:
    """The time limit, and what is left of it, in seconds."""
    limit, left = queue.ask("squeue", "--noheader", f"--jobs={job_id()}", "--format=%l %L").split()
    return queue.seconds(limit), queue.seconds(left)


def fate() -> str:
    """`running`; `evicted` if Slurm is ending it for its time limit or another job; or else `cancelled`.

    A requeue that Slurm or the user has already ordered counts as cancelled: there is nothing to do about either.
    """
    described = queue.ask("scontrol", "--oneliner", "show", "job", job_id(), waits=queue.OUTAGE_WAITS_SECONDS)
    fields = dict(re.findall(r"\b(JobState|Reason|PreemptTime|Restarts)=(\S+)", described))
    if fields["JobState"] == "RUNNING":
        return "running"
    evicted = fields["Reason"] == "TimeLimit" or fields.get("PreemptTime", "None") != "None"
    if evicted and int(fields["Restarts"]) == restarts() and not queue.accounted_state(job_id()).startswith("CANCEL"):
        return "evicted"
    return "cancelled"


def requeue(avoiding: str | None = None) -> None:
    queue.ask("scontrol", "requeue", job_id(), waits=queue.OUTAGE_WAITS_SECONDS)
    if avoiding:  # or the job would get the node that it has just freed
        with suppress(Fault):  # Slurm refuses if too few would be left
            avoided = queue.ask("squeue", "--noheader", f"--jobs={job_id()}", "--format=%x")
            nodes = ",".join(filter(None, (avoided, avoiding)))
            queue.ask("scontrol", "update", f"JobId={job_id()}", f"ExcNodeList={nodes}", waits=(1,))
