"""A run's numbers, in `metrics.jsonl` and TensorBoard."""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from infra.lease import Lease
from infra.storage import appending, atomic


class MetricsLog:
    """Opening it at a step drops the rows after that step, so a restart logs no step twice.

    Each row is on disk when `write` returns. SummaryWriter's thread would lose rows to a kill, and hide a full disk.
    """

    def __init__(self, run: Path, step: int, lease: Lease) -> None:
        self._file, self._lease = run / "metrics.jsonl", lease
        lease.check()
        rows = [row for row in read_metrics(run) if row["step"] <= step]
        with atomic(self._file) as partial:
            partial.write_text("".join(json.dumps(row) + "\n" for row in rows))
        self._events = run / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._events.parent.mkdir(exist_ok=True)
        self._add_event(file_version="brain.Event:2")
        # TensorBoard hides what earlier files hold from a session's first step on.
        self._add_event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: dict[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        self._lease.check()
        with appending(self._file) as stream:
            stream.write(json.dumps({"step": step, **row}).encode() + b"\n")
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._add_event(step=step, summary=Summary(value=scalars))

    def _add_event(self, **content: Any) -> None:
        with appending(self._events) as stream:
            RecordWriter(stream).write(Event(wall_time=time.time(), **content).SerializeToString())


def read_metrics(run: Path) -> list[dict]:
    rows = []
    with suppress(FileNotFoundError):
        for line in (run / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # a kill or a full disk can tear the last line
                rows.append(json.loads(line))
    return rows
