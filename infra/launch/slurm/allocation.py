"""Runs ranks on the nodes of this job. srun starts one task on each node, and that task starts the node's ranks."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Self

import torch

from infra.devices import Hardware
from infra.errors import RankLost, Stopped, likeliest_cause
from infra.launch import stop
from infra.launch.jobs import Job
from infra.launch.launcher import Launcher, Machines
from infra.launch.local import count_ranks
from infra.launch.placement import Placement
from infra.launch.processes import run_ranks
from infra.launch.rank import Rank, Work, open_store
from infra.launch.slurm import this_job
from infra.launch.slurm.step import run_task
from infra.storage.files import write_bytes
from infra.telemetry.terminal import say

_NODE = f"{__package__}.node"
_NVIDIA = "0x10de"
_LISTING_SECONDS = 3  # a shared file system may show another node's new file late


@dataclass(frozen=True, kw_only=True)
class SlurmLauncher(Launcher):
    ranks_per_node: int
    folder: Path

    @classmethod
    def create(cls, job: Job, placement: Placement, folder: Path) -> Self:
        if _check_gpus() and not torch.cuda.is_available():
            say("Warning: Slurm has granted GPUs, but this node has none of NVIDIA's. The job runs on the CPU.")
        was_submitted = "SUBMITIT_EXECUTOR" in os.environ
        per_node = (
            1 if was_submitted and not job.is_distributed else count_ranks(job.most_ranks or placement.ranks_per_node)
        )
        machines = Machines(this_job.nodes() * per_node, Hardware.here())
        part = this_job.array_part() if was_submitted else None  # a user's own array runs another command in each task
        launcher = cls(placement=placement, machines=machines, part=part, ranks_per_node=per_node, folder=folder)
        return launcher.for_job(job)

    def _run_rank(self, work: Work, cwd: Path, rank: Rank) -> object:
        _check_gpus()
        return super()._run_rank(work, cwd, rank)

    def _start(self, work: Work, count: int, distributed: bool) -> list:
        nodes = [
            [Rank(index, count, local, len(indices)) for local, index in enumerate(indices)]
            for indices in batched(range(count), self.ranks_per_node)
        ]
        # A distributed job uses srun even on one node, because Slurm warns only job steps of a preemption.
        if len(nodes) == 1 and not distributed:
            return run_ranks(work, nodes[0], saves=False)
        store = open_store() if distributed and len(nodes) > 1 else None
        task = partial(run_task, pickle.dumps(work), nodes, distributed, store.port if store else None)
        return self._srun(task, len(nodes))

    def _srun(self, task: Callable[[Path], int], nodes: int) -> list:
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch, stop.deferred():
            write_bytes(file := Path(scratch, "step.pickle"), pickle.dumps(task))
            command = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none"]
            command += ["--kill-on-bad-exit=1", "--export=ALL", "--quiet", sys.executable, "-P", "-m", _NODE, str(file)]
            with subprocess.Popen(command, stdin=subprocess.DEVNULL) as srun:
                while srun.poll() is None and not stop.is_requested():
                    time.sleep(0.1)
                srun.send_signal(signal.SIGUSR2)  # srun forwards this signal to its tasks
            if srun.returncode:
                raise _cause(file.parent, nodes, srun.returncode)
            results = (file.with_name(f"results-{node}") for node in range(nodes))
            return [result for of_node in results for result in pickle.loads(of_node.read_bytes())]


def _check_gpus() -> int:
    """Return how many GPUs Slurm granted. Refuse a node whose GPUs have failed, which would quietly use its CPU."""
    granted = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    vendors = (file.read_text().strip() for file in Path("/sys/bus/pci/devices").glob("*/vendor"))
    if usable < granted and _NVIDIA in vendors:
        raise this_job.BadNode(f"Slurm has granted {granted} GPUs, but PyTorch can use {usable}. Check the driver.")
    return granted


def _cause(folder: Path, nodes: int, status: int) -> BaseException:
    """Find the original failure. When one node fails, the others fail too, or are told to stop."""
    deadline = time.monotonic() + _LISTING_SECONDS
    while len(files := list(folder.glob("failure-*"))) < nodes and time.monotonic() < deadline:
        time.sleep(0.1)
    failures = [pickle.loads(file.read_bytes()) for file in sorted(files, key=lambda file: file.stat().st_mtime)]
    faults = [failure for failure in failures if not isinstance(failure, Stopped)]
    if faults:
        return likeliest_cause(faults)
    if len(failures) == nodes or stop.is_requested():
        return Stopped()
    return RankLost(f"A node's ranks were killed, perhaps for lack of memory (srun's status is {status}).")
