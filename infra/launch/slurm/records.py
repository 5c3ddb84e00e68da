"""The files through which a Slurm job reports to whoever waits for it."""

from pathlib import Path
from typing import Any

from infra.errors import Fault, UserError, explain, is_users_mistake
from infra.storage.files import read_json, write_json

SUBMITTED = "submitted.json"
"""The ids of a job's latest submission."""
FOLLOWERS = "followers.json"
"""The names of all that follow it."""


def write_outcome(folder: Path, job_id: str, result: Any = None, error: BaseException | None = None) -> None:
    failure = {"error": explain(error), "users_mistake": is_users_mistake(error)} if error else {}
    write_json(folder / f"outcome-{job_id}.json", {"result": result} | failure)


def read_outcome(folder: Path, job_id: str) -> tuple[Any, Exception | None] | None:
    """None if the job never got as far as writing one."""
    if (outcome := read_json(folder / f"outcome-{job_id}.json", None)) is None:
        return None
    kind = UserError if outcome.get("users_mistake") else Fault
    return outcome["result"], kind(outcome["error"]) if "error" in outcome else None
