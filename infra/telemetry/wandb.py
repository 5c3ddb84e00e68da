"""Mirrors a run's metrics to Weights & Biases, whose own environment variables choose the account or offline mode."""

import tempfile
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from infra.errors import UserError
from infra.storage.files import Location, read_json, write_json
from infra.telemetry.terminal import say


def check_installed() -> None:
    if not find_spec("wandb"):
        raise UserError("`wandb` needs Weights & Biases. Run `pip install wandb`, or leave the setting out.")


class Mirror:
    """Every restart continues one W&B run. `metrics.jsonl` is the record, so training goes on if W&B cannot start."""

    def __init__(self, project: str, name: str, run: Location, settings: dict[str, Any]) -> None:
        import wandb

        if not (identity := read_json(run / "wandb.json", None)):
            write_json(run / "wandb.json", identity := {"id": uuid.uuid4().hex[:16]})
        self._run = None
        try:
            self._run = wandb.init(
                project=project,
                id=identity["id"],
                name=name,
                dir=run if isinstance(run, Path) else tempfile.gettempdir(),
                config=settings,
                resume="allow",
                settings=wandb.Settings(console="off", quiet=True),
            )
            self._run.define_metric("*", step_metric="step")  # W&B's own step cannot go back to a checkpoint
        except wandb.Error as error:
            say(f"Nothing is logged to Weights & Biases: {error} On nodes without internet, set WANDB_MODE=offline.")

    def write(self, step: int, values: dict[str, float]) -> None:
        if self._run:
            self._run.log({"step": step, **values})

    def close(self) -> None:
        if self._run:
            self._run.finish()
