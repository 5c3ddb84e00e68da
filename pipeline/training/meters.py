"""Per-rank measurements. Collectives make a step equally long on all ranks, so step time cannot reveal a straggler."""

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
        """Time the forward pass. Under ZeRO 1 and 2 it waits for no other rank's pass, but may for the network."""
        start = self._now()
        yield
        self._forward = (start, self._now())

    def read(self, seconds: float) -> dict[str, float]:
        """Return and publish the measurements of the last `seconds`. The device must be synchronised first."""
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
