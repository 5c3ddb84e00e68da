"""The local launcher: this machine's GPUs, or its CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from infra.devices import Hardware, gpu_count
from infra.errors import UserError
from infra.launch.driver import Pool
from infra.launch.jobs import Machines
from infra.launch.launcher import Launcher, Watch, Work
from infra.launch.placement import Placement
from infra.launch.processes import run_ranks
from infra.launch.rank import Rank

IN_THIS_PROCESS = {"cpu"}
"""Where a lone rank needs no process of its own. A fault on a GPU would leave this one unable to step down."""
_CPU_JOBS_AT_ONCE = 2


def count_ranks(requested: int | None) -> int:
    """One for each GPU, unless told otherwise."""
    gpus = gpu_count()
    if requested and 0 < gpus < requested:
        raise UserError(f"--ranks-per-node is {requested}, but only {gpus} GPUs are visible. Each rank needs its own.")
    return requested or gpus or 1


@dataclass(frozen=True)
class Local(Launcher):
    slots: Sequence[int] | None = None
    """The devices that this job may use, if it shares the machine. A job that has it alone may run in this process."""
    capacity: int = 1

    def isolated(self) -> Self:
        return replace(self, slots=self.slots or range(self.machines.ranks))

    def _start_distributed(self, work: Work, count: int) -> list:
        return self._start(work, count, saves=True)

    def _start_independent(self, work: Work, count: int) -> list:
        return self._start(work, count, saves=False)

    def _start(self, work: Work, count: int, saves: bool) -> list:
        if self.slots is None and count == 1 and self.machines.hardware.kind in IN_THIS_PROCESS:
            return [work(Rank())]
        slots, sharers = self.slots or range(count), max(count, self.capacity)
        return run_ranks(work, [Rank(i, count, i, sharers, gpu=slots[i]) for i in range(count)], saves=saves)


class LocalPool(Pool):
    def __init__(self, placement: Placement) -> None:
        if (placement.nodes or 1) > 1:
            raise UserError(f"--nodes is {placement.nodes}, which needs --launcher slurm or --launcher ray.")
        self.ranks = count_ranks(placement.ranks_per_node)
        self.capacity = gpu_count() or _CPU_JOBS_AT_ONCE * self.ranks

    def likely_hardware(self) -> Hardware:
        return Hardware.here()

    def launcher(self, watch: Watch, slots: Sequence[int] | None) -> Launcher:
        machines = Machines(len(slots) if slots else self.ranks, Hardware.here())
        return Local(machines, watch, None, slots, self.capacity if slots else 1)
