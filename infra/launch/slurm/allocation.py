"""Ranks on the nodes of this job. srun starts one task on each node, and that task starts the node's ranks."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from infra.devices import Hardware
from infra.errors import RankLost, Stopped, likeliest_cause
from infra.launch import stop
from infra.launch.jobs import Job, Machines
from infra.launch.launcher import Launcher, Watch, Work
from infra.launch.local import count_ranks
from infra.launch.placement import Placement
from infra.launch.processes import run_ranks
from infra.launch.rank import Rank
from infra.launch.slurm import this_job
from infra.launch.slurm.step import Step
from infra.storage.files import write_bytes
from infra.telemetry.terminal import say

_NODE = f"{__package__}.node"
_NVIDIA = "0x10de"
_LISTING_SECONDS = 3  # a shared file system may show another node's new file late


def allocate(job: Job, placement: Placement, folder: Path) -> Launcher:
    _check_gpus()
    if _gpus_granted() and not torch.cuda.is_available():
        say("Warning: Slurm has granted GPUs, but this node has none of NVIDIA's. The job runs on the CPU.")
    was_submitted = "SUBMITIT_EXECUTOR" in os.environ
    ranks_per_node = 1 if was_submitted and not job.is_distributed else count_ranks(placement.ranks_per_node)
    machines = Machines(this_job.nodes() * ranks_per_node, Hardware.here())
    # An array of the user's own runs a different command in each task.
    part = this_job.array_part() if was_submitted else None
    return Allocation(machines, Watch.of(job, placement), part, ranks_per_node, folder)


def _gpus_granted() -> int:
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def _check_gpus() -> None:
    """Or a node whose GPUs have failed would quietly train on its CPU."""
    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    vendors = (file.read_text().strip() for file in Path("/sys/bus/pci/devices").glob("*/vendor"))
    if usable < _gpus_granted() and _NVIDIA in vendors:
        raise this_job.bad_node(
            f"Slurm has granted {_gpus_granted()} GPUs, but PyTorch can use {usable}. Check the driver."
        )


def _on_sound_gpus(work: Work, rank: Rank) -> object:
    _check_gpus()
    return work(rank)


@dataclass(frozen=True)
class Allocation(Launcher):
    ranks_per_node: int
    folder: Path

    def _start_distributed(self, work: Work, count: int) -> list:
        """Through srun even on one node, because the warning of a preemption is sent only to steps."""
        if count == self.ranks_per_node:
            return self._srun(work, count, saves=True)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # it listens on every address
        return self._srun(work, count, saves=True, port=store.port)

    def _start_independent(self, work: Work, count: int) -> list:
        if count <= self.ranks_per_node:
            return run_ranks(work, [Rank(i, count, i, count) for i in range(count)], saves=False)
        return self._srun(work, count, saves=False)

    def _srun(self, work: Work, count: int, *, saves: bool, port: int | None = None) -> list:
        step = Step(pickle.dumps(partial(_on_sound_gpus, work)), count, self.ranks_per_node, saves, port)
        nodes = -(-count // self.ranks_per_node)
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as scratch, stop.deferred():
            write_bytes(file := Path(scratch, "step.pickle"), pickle.dumps(step))
            command = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none"]
            command += ["--kill-on-bad-exit=1", "--export=ALL", "--quiet", sys.executable, "-P", "-m", _NODE, str(file)]
            with subprocess.Popen(command, stdin=subprocess.DEVNULL) as srun:
                while srun.poll() is None and not stop.is_requested():
                    time.sleep(0.1)
                srun.send_signal(signal.SIGUSR2)  # it passes this one on
            if srun.returncode:
                raise _cause(Path(scratch), nodes, srun.returncode)
            return [
                each for node in range(nodes) for each in pickle.loads(Path(scratch, f"results-{node}").read_bytes())
            ]


def _cause(folder: Path, nodes: int, status: int) -> BaseException:
    """When one node fails, the others fail too, or are told to stop."""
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
