"""What each rank measures of itself. All ranks take equally long over a step, so that cannot show which is slow."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from infra.telemetry import gauges


class Meters:
    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, psutil.Process()
        self._waited = 0.0
        self._forward: tuple | None = None

    def waiting_for[Item](self, items: Iterator[Item]) -> Iterator[Item]:
        start = time.perf_counter()
        for item in items:
            self._waited += time.perf_counter() - start
            yield item
            start = time.perf_counter()

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Under ZeRO 1 and 2 it has no collective, so no rank waits for another in it."""
        start = self._now()
        yield
        self._forward = (start, self._now())

    def read(self, seconds: float) -> dict[str, float]:
        """Of the last `seconds`, and shown as gauges too. The device must have caught up."""
        assert self._forward
        (start, end), on_gpu = self._forward, self._device.type == "cuda"
        values = {
            "data_wait_share": self._waited / seconds,
            "forward_seconds": start.elapsed_time(end) / 1000 if on_gpu else end - start,
            "memory_bytes": torch.cuda.max_memory_reserved() if on_gpu else self._process.memory_info().rss,
        }
        self._waited = 0.0
        gauges.show(**values)
        return values

    def _now(self) -> torch.cuda.Event | float:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
