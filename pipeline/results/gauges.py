"""Expose a run's newest scores to Prometheus."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress

from infra.errors import Fault, UserError
from infra.storage.files import Location
from infra.telemetry.gauges import Labelled
from pipeline.results.scores import StoredScore, newest_scores, samples_homes


class ScoreGauges:
    """Storage may be slow, so a scrape returns the scores last read and refreshes them in the background."""

    def __init__(self, run: Location) -> None:
        self._run, self._scores = run, list[StoredScore]()
        self._next_refresh = 0.0

    def by_name(self) -> dict[str, Labelled]:
        return {"score": self._values, "scored_step": lambda: [({}, score.step) for score in self._scores[:1]]}

    def _values(self) -> Iterator[tuple[dict[str, str], float]]:
        if time.monotonic() > self._next_refresh:
            self._next_refresh = float("inf")
            threading.Thread(target=self._refresh, daemon=True).start()
        latest = {
            (key, "-".join(score.folder.name.split("-")[2:])): value
            for score in reversed(self._scores)
            for key, value in score.values.items()
        }
        return (({"metric": key, "variant": variant}, value) for (key, variant), value in latest.items())

    def _refresh(self) -> None:
        start = time.monotonic()
        with suppress(OSError, Fault, UserError, ValueError):
            self._scores = newest_scores(self._run, samples_homes(self._run))
        self._next_refresh = start + 1000 * min(0.3, time.monotonic() - start)
