"""A short distributed job that checks the nodes. It is launched in the same way as training."""

import json
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from dit.execution import Execution
from infra.devices import Hardware, matmul_flops, synchronize
from infra.errors import UserError
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.files import Location, write_json
from pipeline.doctor.findings import Finding, attempt, cached_weights, can_read, can_write
from pipeline.planning.execution import choose_precision
from pipeline.planning.pace import SHARE_OF_MATMUL_RATE, Pace, best_node_count
from pipeline.settings.recipe import Recipe

_REDUCED_VALUES = {"cuda": 2**26, "cpu": 2**20}
_SEEN = "seen.json"


@dataclass(frozen=True, kw_only=True)
class Examine(Job):
    """Checks every rank. `out` is a new folder in the runs folder, with a marker file from the submitting machine."""

    stage, is_distributed, owns_folder = "doctor", True, False
    inputs: tuple[Location, ...]
    scratch: Path | None
    recipes: tuple[list[Recipe], str] | None
    """The recipes whose pretrained weights every node must have, and the name that the user gave for them."""
    pace: Pace | None = None
    """That of the recipe's training, or of a sweep's largest trial, if the user named one."""

    def leave_mark(self) -> None:
        write_json(self.out / _SEEN, [])

    def finished(self) -> None:
        return None

    def plan(self, machines: Machines) -> Plan:
        return Plan({}, self._examine)

    def _examine(self, launcher: Launcher) -> list:
        launcher.run_distributed(self._on_rank)
        return json.loads((self.out / _SEEN).read_bytes())

    def _on_rank(self, rank: Rank) -> None:
        host = socket.gethostname()
        own = [attempt(f"device {rank.local_index}", lambda: _device(rank)), *self._of_node(rank)]
        with rank.process_group():
            collective, everyone = attempt("collective", lambda: _collective(rank)), [[]] * rank.count  # type: ignore[var-annotated]
            dist.all_gather_object(everyone, [each._replace(subject=f"{host}: {each.subject}") for each in own])
            dist.all_reduce(failures := torch.tensor(float(collective.verdict != "ok"), device=rank.device))
            advice = [attempt("nodes", partial(_advice, self.pace, rank))] if self.pace and not failures else []
            if rank.is_leader:
                write_json(
                    self.out / _SEEN, [*(each for findings in everyone for each in findings), collective, *advice]
                )

    def _of_node(self, rank: Rank) -> Iterator[Finding]:
        if rank.local_index:
            return
        mount = "Mount it at the same path on every node, or change the site file."
        yield attempt("runs", partial(self._is_shared, rank), mount)
        yield from (attempt("input", partial(can_read, place), mount) for place in self.inputs)
        if self.scratch:
            yield attempt("scratch", partial(_scratch, self.scratch, rank), "Set `scratch` to a node's own disk.")
        yield attempt("compiler", _compiler)
        yield from cached_weights(*self.recipes) if self.recipes else ()

    def _is_shared(self, rank: Rank) -> str:
        can_read(self.out / _SEEN)
        can_write(self.out, str(rank.index))
        return "shared and writable"


def _compiler() -> str:
    hardware = Hardware.here()
    if hardware.kind == "cuda" and hardware.missing_for_compile:
        raise UserError(f"Compiling needs {hardware.missing_for_compile}. Install them, or every stage will be slower.")
    return "ready" if hardware.kind == "cuda" else "not needed"


def _scratch(folder: Path, rank: Rank) -> str:
    if "$" in (expanded := os.path.expandvars(folder)):
        raise UserError(f"{expanded} names a variable that is not set in a job.")
    return can_write(Path(expanded), f"{os.getpid()}-{rank.index}")


def _device(rank: Rank) -> str:
    device, precision = rank.device, choose_precision(None, Hardware.here())
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{rank.cores} CPU cores and no GPU"
    return f"{name}, {_tflops(rank):,.1f} TFLOP/s in {precision}"


def _tflops(rank: Rank) -> float:
    return matmul_flops(rank.device, Execution(precision=choose_precision(None, Hardware.here())).dtype) / 1e12


def _advice(pace: Pace, rank: Rank) -> str:
    dist.all_reduce(leaders := torch.tensor(float(rank.local_index == 0), device=rank.device))
    if (nodes := int(leaders.item())) == 1:
        return "to learn how many pay for this recipe, give --nodes 2"
    speeds = pace.paying_nodes(rank.count // nodes, SHARE_OF_MATMUL_RATE * _tflops(rank), _bus_bandwidth(rank))
    listed = "; ".join(
        f"{count} would be {speed:.1f} times as fast as one" for count, speed in speeds.items() if count > 1
    )
    return f"at these rates, use {best_node_count(speeds)} for this recipe. {listed}".strip()


def _collective(rank: Rank) -> str:
    rate = _bus_bandwidth(rank)
    return f"{rank.count} ranks agree, at {rate / 1e9:.1f} GB/s each" if rate else "one rank, so nothing was sent"


def _bus_bandwidth(rank: Rank) -> float:
    for _ in range(2):  # the first all-reduce opens the connections, so time the second
        values = torch.full((_REDUCED_VALUES[rank.device.type],), rank.index + 1.0, device=rank.device)
        synchronize(rank.device)
        start = time.perf_counter()
        dist.all_reduce(values)
        synchronize(rank.device)
        seconds = time.perf_counter() - start
    if (values != rank.count * (rank.count + 1) / 2).any():
        raise UserError("An all-reduce gave a wrong sum. Report these nodes to the cluster's administrators.")
    return 2 * (rank.count - 1) / rank.count * values.nbytes / seconds
