"""The task that srun starts on a node. It only watches the node's ranks, so it spares itself importing PyTorch."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path

from infra.errors import FastPathFailed, exit_status
from infra.launch import stop
from infra.launch.processes import portable, run_ranks
from infra.launch.rank import Rank
from infra.launch.slurm import this_job
from infra.storage.files import write_bytes


@dataclass(frozen=True)
class Step:
    pickled_work: bytes
    count: int
    ranks_per_node: int
    saves: bool
    port: int | None

    def run_on_this_node(self, folder: Path) -> int:
        node = int(os.environ["SLURM_PROCID"])
        indices = range(self.count)[node * self.ranks_per_node :][: self.ranks_per_node]
        rendezvous = (os.environ["SLURM_LAUNCH_NODE_IPADDR"], self.port) if self.port else None
        try:
            stop.check()
            ranks = [Rank(index, self.count, local, len(indices), rendezvous) for local, index in enumerate(indices)]
            write_bytes(folder / f"results-{node}", pickle.dumps(run_ranks(self._work, ranks, saves=self.saves)))
        except BaseException as error:
            is_gpus = "CUDA error" in str(error) and "out of memory" not in str(error)
            is_nodes = is_gpus and not isinstance(error, FastPathFailed)
            failure = this_job.bad_node(str(error).strip()) if is_nodes else portable(error)
            write_bytes(folder / f"failure-{node}", pickle.dumps(failure))
            return exit_status(error)
        return 0

    def _work(self, rank: Rank) -> object:
        return pickle.loads(self.pickled_work)(rank)
