"""Each rank serves its gauges on a free port, and announces that port in a file for Prometheus to discover."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from infra.errors import Fault
from infra.storage.files import short_hash, write_json
from infra.telemetry import gauges
from infra.telemetry.terminal import say

_EVERY_ADDRESS = ("0.0.0.0", "::")


@dataclass(frozen=True)
class Exporter:
    targets: Path
    """The folder that Prometheus watches."""
    address: str
    stage: str
    folder: str

    @contextmanager
    def serving(self, rank: int) -> Iterator[None]:
        from prometheus_client import CollectorRegistry, start_http_server

        # The labels are on the series and not on the target: a stale file may point at a port that is in new use.
        registry = CollectorRegistry()
        registry.register(_Gauges({"stage": self.stage, "folder": self.folder, "rank": str(rank)}))
        process = psutil.Process()
        gauges.show(host_memory_bytes=lambda: process.memory_info().rss)
        with ExitStack() as stack:
            try:
                server, _ = start_http_server(0, self.address, registry)
                stack.callback(_shut, server)
                host = socket.gethostname() if self.address in _EVERY_ADDRESS else self.address
                host = f"[{host}]" if ":" in host else host
                file = self.targets / f"{self._name}-{rank}.json"
                write_json(file, [{"targets": [f"{host}:{server.server_port}"]}])
                stack.callback(file.unlink, missing_ok=True)
            except (OSError, Fault) as error:  # a week of training is worth more than its graphs
                say(f"Prometheus will not see this job. {error}")
            yield

    def remove_targets(self, rank: int | None) -> None:
        """Remove the target file that a killed rank left behind, or those of all ranks if `rank` is None."""
        for file in self.targets.glob(f"{self._name}-{'*' if rank is None else rank}.json"):
            with suppress(OSError):
                file.unlink()

    @property
    def _name(self) -> str:
        return f"{self.stage}-{short_hash(self.folder, 12)}"


def _shut(server: Any) -> None:
    with suppress(OSError):
        server.socket.shutdown(socket.SHUT_RDWR)  # wakes the serving thread, which else polls twice a second
    server.shutdown()
    server.server_close()


@dataclass(frozen=True, eq=False)
class _Gauges:
    labels: dict[str, str]

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        series: dict[str, Any] = {
            name: [({}, value() if callable(value) else value)] for name, value in gauges.plain.copy().items()
        }
        for name, samples in (series | {name: read() for name, read in gauges.labelled.copy().items()}).items():
            family = name.removesuffix("_total")
            kind = "gauge" if family == name else "counter"
            metric = Metric(f"dit_{family}", family.replace("_", " ").capitalize(), kind)
            for labels, value in samples:
                metric.add_sample(f"dit_{name}", self.labels | labels, value)
            yield metric
