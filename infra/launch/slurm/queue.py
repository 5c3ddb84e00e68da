"""Runs Slurm's commands, and reads its queue."""

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from infra.errors import Fault, UserError, retry

_BUSY_WAITS_SECONDS = (1, 5, 15)
OUTAGE_WAITS_SECONDS = (1, 5, *[15] * 60)
"""These outlast a restart of the controller. They are for requests without which a run would end."""


class Queued(NamedTuple):
    id: str
    """For a task of an array, this is the id of the whole array."""
    state: str
    reason: str


def ask(*command: str, waits: Sequence[float] = _BUSY_WAITS_SECONDS, timeout: float = 120) -> str:
    """Return a Slurm command's output. If it fails, try again after each of the `waits`."""
    return retry(partial(_run, command, timeout), Fault, waits)


def _run(command: Sequence[str], timeout: float) -> str:
    # Users set these variables to restyle the output, and they also filter it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    try:
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)
    except FileNotFoundError:
        raise UserError(f"`{command[0]}` is not here. Run this on a Slurm cluster, or with --launcher local.") from None
    except subprocess.TimeoutExpired:
        raise Fault(f"`{' '.join(command)}` failed: no answer within {timeout} seconds") from None
    if done.returncode:
        raise Fault(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return re.sub(r"(?m)^CLUSTER: .*$", "", done.stdout).strip()  # SLURM_CLUSTERS adds that heading


def my_jobs(timeout: float = 120) -> dict[str, list[Queued]]:
    """Return this user's pending and running jobs by name."""
    jobs = defaultdict(list)
    listing = ask("squeue", "--me", "--all", "--noheader", "--format=%F|%T|%r|%j", waits=(), timeout=timeout)
    for line in listing.splitlines():
        *fields, name = line.split("|", 3)
        jobs[name].append(Queued(*fields))
    return dict(jobs)


def accounted_state(job: str) -> str:
    """Return the job's state from sacct, or an empty string on a cluster without accounting."""
    with suppress(Fault, UserError):
        return ask("sacct", "--allocations", "--noheader", "--parsable2", "--format=State", f"--jobs={job}", waits=())
    return ""


def seconds(duration: str) -> int | None:
    """Parse M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Return None for a word, such as UNLIMITED."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", duration):
        return None
    days, _, clock = duration.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))
