"""This process's gauges. Setting one only writes a dictionary entry, which the exporter reads when it is scraped."""

import time
from collections.abc import Callable, Iterable

Value = float | Callable[[], float]
Labelled = Callable[[], Iterable[tuple[dict[str, str], float]]]

plain: dict[str, Value] = {}
labelled: dict[str, Labelled] = {}
_last_progress = time.monotonic()


def show(**values: Value) -> None:
    plain.update(values)


def note_activity() -> None:
    """Tell the watchdog that work goes on, although nothing countable has been finished."""
    global _last_progress
    _last_progress = time.monotonic()


def note_progress(done: float, total: float) -> None:
    note_activity()
    plain["progress_done"], plain["progress_goal"] = done, total


def seconds_since_progress() -> float:
    return time.monotonic() - _last_progress


def reset() -> None:
    plain.clear()
    labelled.clear()
    note_progress(0, 0)
    show(seconds_since_progress=seconds_since_progress)
