"""Writes a run's metrics to `metrics.jsonl` and TensorBoard, and reads them back."""

import io
import json
import math
import time
from contextlib import suppress
from typing import Any

from infra.storage.files import Location
from infra.storage.growing import start_log
from infra.storage.lease import Lease
from infra.telemetry.wandb import Mirror

METRICS = "metrics.jsonl"
_TAIL_BYTES = 4096


class MetricsLog:
    """Opening it at a step drops the rows after that step, so a restart logs no step twice.

    SummaryWriter is not used: its thread would lose rows to a kill, and hide a full disk.
    """

    def __init__(self, run: Location, step: int, lease: Lease, mirror: Mirror | None = None) -> None:
        self._mirror = mirror
        rows = "".join(json.dumps(row) + "\n" for row in read_metrics(run) if row["step"] <= step)
        self._rows = start_log(run / METRICS, rows.encode(), lease.check)
        # TensorBoard hides what earlier files hold from a session's first step on.
        start = _event(file_version="brain.Event:2") + _event(step=step + 1, session_log={"status": "START"})
        events = run / "tensorboard" / f"events.out.tfevents.{time.time():.6f}"
        self._events = start_log(events, start, lease.check)

    def write(self, step: int, values: dict[str, float]) -> None:
        row = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        self._rows.write(json.dumps({"step": step, **row}).encode() + b"\n")
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._events.write(_event(step=step, summary={"value": scalars}))
        if self._mirror:
            self._mirror.write(step, values)

    def flush(self) -> None:
        """Call this before a checkpoint commits, or a restart from it would leave a gap in the log."""
        self._rows.flush()
        self._events.flush()

    def close(self) -> None:
        self._rows.close()
        self._events.close()
        if self._mirror:
            self._mirror.close()


def _event(**content: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    record = io.BytesIO()
    RecordWriter(record).write(Event(wall_time=time.time(), **content).SerializeToString())
    return record.getvalue()


def read_metrics(run: Location) -> list[dict]:
    with suppress(FileNotFoundError):
        return _parse((run / METRICS).read_bytes())
    return []


def last_metrics(run: Location) -> dict:
    """Return the newest row, without reading the others."""
    with suppress(FileNotFoundError, IndexError), (run / METRICS).open("rb") as stream:
        start = stream.seek(max(0, stream.seek(0, io.SEEK_END) - _TAIL_BYTES))
        return _parse(stream.read().partition(b"\n")[2] if start else stream.read())[-1]
    return {}


def _parse(lines: bytes) -> list[dict]:
    rows = []
    for line in lines.splitlines():
        with suppress(ValueError):  # a kill or a full disk can tear the last line
            rows.append(json.loads(line))
    return rows
