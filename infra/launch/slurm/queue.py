"""Questions to Slurm's controller."""

import os
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from infra.errors import Fault, UserError

_BUSY_WAITS_SECONDS = (1, 5, 15)
OUTAGE_WAITS_SECONDS = (1, 5, *[15] * 60)
"""For a request that a run's life depends on, while the controller restarts."""


class Queued(NamedTuple):
    id: str
    """Of the job, or of the whole array."""
    state: str
    reason: str


def ask(*command: str, waits: Sequence[float] = _BUSY_WAITS_SECONDS, timeout: float = 120) -> str:
    # Users set these to restyle the output, and they also filter it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))}
    for wait in (*waits, None):
        try:
            done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=timeout)
            if done.returncode == 0:
                return re.sub(r"(?m)^CLUSTER: .*$", "", done.stdout).strip()  # SLURM_CLUSTERS adds that heading
            problem = done.stderr.strip()
        except FileNotFoundError:
            raise UserError(
                f"`{command[0]}` is not here. Run this on a Slurm cluster, or with --launcher local."
            ) from None
        except subprocess.TimeoutExpired:
            problem = f"no answer within {timeout} seconds"
        if wait is None:
            raise Fault(f"`{' '.join(command)}` failed: {problem}")
        time.sleep(wait)
    raise AssertionError("the last try returns or raises")


def my_jobs(timeout: float = 120) -> dict[str, list[Queued]]:
    """By name, this user's jobs that have not ended."""
    jobs = defaultdict(list)
    listing = ask("squeue", "--me", "--all", "--noheader", "--format=%F|%T|%r|%j", waits=(), timeout=timeout)
    for line in listing.splitlines():
        *fields, name = line.split("|", 3)
        jobs[name].append(Queued(*fields))
    return dict(jobs)


def accounted_state(job: str) -> str:
    """Empty on a cluster without accounting."""
    with suppress(Fault, UserError):
        return ask("sacct", "--allocations", "--noheader", "--parsable2", "--format=State", f"--jobs={job}", waits=())
    return ""


def seconds(duration: str) -> int | None:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. None for a word, such as UNLIMITED."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", duration):
        return None
    days, _, clock = duration.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))
