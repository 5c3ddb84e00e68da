"""The task that srun runs on a node. It only supervises the node's ranks, so it does not import PyTorch."""

import os
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path

from infra.errors import FastPathFailed, exit_status
from infra.launch import stop
from infra.launch.processes import picklable, run_ranks
from infra.launch.rank import Rank
from infra.launch.slurm.this_job import BadNode
from infra.storage.files import write_bytes


def run_task(pickled_work: bytes, ranks_by_node: list[list[Rank]], saves: bool, port: int | None, folder: Path) -> int:
    """Run this node's ranks, leave their results or their failure in `folder`, and return an exit status."""
    node = int(os.environ["SLURM_PROCID"])
    rendezvous = (os.environ["SLURM_LAUNCH_NODE_IPADDR"], port) if port else None
    try:
        stop.check()
        ranks = [replace(rank, rendezvous=rendezvous) for rank in ranks_by_node[node]]
        results = run_ranks(partial(_unpickle_and_run, pickled_work), ranks, saves=saves)
        write_bytes(folder / f"results-{node}", pickle.dumps(results))
    except BaseException as error:
        is_gpu_fault = "CUDA error" in str(error) and "out of memory" not in str(error)
        is_bad_node = is_gpu_fault and not isinstance(error, FastPathFailed)
        failure = BadNode(str(error).strip()) if is_bad_node else picklable(error)
        write_bytes(folder / f"failure-{node}", pickle.dumps(failure))
        return exit_status(error)
    return 0


def _unpickle_and_run(pickled_work: bytes, rank: Rank) -> object:
    return pickle.loads(pickled_work)(rank)
