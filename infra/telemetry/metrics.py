"""A run's numbers, in `metrics.jsonl` and TensorBoard."""

import json
import math
from contextlib import suppress
from pathlib import Path

from infra.storage import atomic


class MetricsLog:
    """Opening it at a step drops the rows after that step, so a restart logs no step twice."""

    def __init__(self, run: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._file = run / "metrics.jsonl"
        rows = [row for row in read_metrics(run) if row["step"] <= step]
        with atomic(self._file) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._board = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)

    def write(self, step: int, values: dict[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        with self._file.open("a") as stream:
            stream.write(json.dumps({"step": step, **row}) + "\n")
        for name, value in values.items():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        self._board.close()


def read_metrics(run: Path) -> list[dict]:
    rows = []
    with suppress(FileNotFoundError):
        for line in (run / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # a kill or a full disk can tear the last line
                rows.append(json.loads(line))
    return rows
