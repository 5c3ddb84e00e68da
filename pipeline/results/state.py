"""`state.json` records how a run's latest attempt went."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel

from infra.errors import Fault, UserError, explain
from infra.storage.files import Location, write_json
from infra.storage.lease import Lease
from pipeline.folders.manifests import FORMAT_VERSION

STATE = "state.json"


class State(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    restarts: int = 0
    slurm_job: str | None = None
    error: str | None = None


def read_state(run: Location) -> State | None:
    with suppress(FileNotFoundError, ValueError):
        return State.model_validate_json((run / STATE).read_bytes())
    return None


@contextmanager
def attempt(run: Location, lease: Lease) -> Iterator[int]:
    """Record an attempt and any error that ends it. Yields the number of earlier attempts."""
    before = read_state(run)
    state = State(restarts=before.restarts + 1 if before else 0, slurm_job=os.environ.get("SLURM_JOB_ID"))
    write_json(run / STATE, state.model_dump())
    try:
        yield state.restarts
    except Exception as error:
        with suppress(Fault, UserError, OSError):  # the storage itself may have failed
            lease.check()
            write_json(run / STATE, state.model_dump() | {"error": explain(error)})
        raise
