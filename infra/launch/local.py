"""The local launcher, which runs ranks on this machine's GPUs or its CPU."""

import os
from dataclasses import dataclass, replace
from typing import Self

from infra.devices import Hardware, gpu_count
from infra.errors import UserError
from infra.launch.launcher import Launcher, Machines
from infra.launch.placement import Placement
from infra.launch.processes import run_ranks
from infra.launch.rank import Rank, Work

IN_THIS_PROCESS = {"cpu"}
"""The devices on which a single rank runs in the command's own process. A GPU fault would leave no way to retry."""
_CPU_JOBS_AT_ONCE = 2


def count_ranks(requested: int | None) -> int:
    """Return the number of ranks on this node. The default is one for each GPU."""
    gpus = gpu_count()
    if requested and 0 < gpus < requested:
        raise UserError(f"--ranks-per-node is {requested}, but only {gpus} GPUs are visible. Each rank needs its own.")
    return requested or gpus or 1


@dataclass(frozen=True, kw_only=True)
class LocalLauncher(Launcher):
    is_isolated: bool = False

    @classmethod
    def create(cls, placement: Placement) -> Self:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = "lo"  # the ranks share a machine, so nothing needs to listen beyond it
        if (placement.nodes or 1) > 1:
            raise UserError(f"--nodes is {placement.nodes}, which needs --launcher slurm or --launcher ray.")
        ranks = count_ranks(placement.ranks_per_node)
        capacity = gpu_count() or _CPU_JOBS_AT_ONCE * ranks
        return cls(placement=placement, machines=Machines(ranks, Hardware.here()), capacity=capacity)

    def isolated(self) -> Self:
        return replace(self, is_isolated=True)

    def _start(self, work: Work, count: int, distributed: bool) -> list:
        if count == 1 and self.machines.hardware.kind in IN_THIS_PROCESS and not (self.slots or self.is_isolated):
            return [work(Rank())]
        gpus, local_count = (self.slots, self.capacity) if self.slots else (range(count), count)
        return run_ranks(work, [Rank(i, count, i, local_count, gpu=gpus[i]) for i in range(count)], saves=distributed)
