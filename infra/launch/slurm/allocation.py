"""Ranks on the nodes of this job. srun starts one task on each node, and that task starts the node's ranks."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from infra.devices import Hardware
from infra.errors import Fault, RankLost, Stopped, TuningFailed, exit_status, likeliest_cause
from infra.launch import stop
from infra.launch.jobs import Job, Machines
from infra.launch.launcher import Launcher, Watch, Work
from infra.launch.local import count_ranks
from infra.launch.placement import Placement
from infra.launch.processes import portable, run_ranks
from infra.launch.rank import Rank
from infra.launch.slurm import this_job
from infra.storage.files import write_bytes
from infra.telemetry.terminal import say

_NVIDIA = "0x10de"
_LISTING_SECONDS = 3  # a shared file system may show another node's new file late


def allocate(job: Job, placement: Placement, folder: Path) -> Launcher:
    _check_gpus()
    if _gpus_granted() and not torch.cuda.is_available():
        say("Warning: Slurm has granted GPUs, but this node has none of NVIDIA's. The job runs on the CPU.")
    was_submitted = "SUBMITIT_EXECUTOR" in os.environ
    ranks_per_node = 1 if was_submitted and not job.is_gang else count_ranks(placement.ranks_per_node)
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
        raise _bad_node(f"Slurm has granted {_gpus_granted()} GPUs, but PyTorch can use {usable}. Check the driver.")


def _bad_node(message: str) -> Fault:
    return this_job.BadNode(message, os.environ["SLURMD_NODENAME"])


@dataclass(frozen=True)
class Allocation(Launcher):
    ranks_per_node: int
    folder: Path

    def _start_gang(self, work: Work, count: int) -> list:
        """Through srun even on one node, because the warning of a preemption is sent only to steps."""
        if count == self.ranks_per_node:
            return self._srun(_Step(work, count, self.ranks_per_node, True, None))
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # it listens on every address
        return self._srun(_Step(work, count, self.ranks_per_node, True, store.port))

    def _start_apart(self, work: Work, count: int) -> list:
        if count <= self.ranks_per_node:
            return run_ranks(work, [Rank(i, count, i, count) for i in range(count)], saves=False)
        return self._srun(_Step(work, count, self.ranks_per_node, False, None))

    def _srun(self, step: "_Step") -> list:
        nodes = -(-step.count // step.ranks_per_node)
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


@dataclass(frozen=True)
class _Step:
    work: Work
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
            _check_gpus()
            ranks = [Rank(index, self.count, local, len(indices), rendezvous) for local, index in enumerate(indices)]
            write_bytes(folder / f"results-{node}", pickle.dumps(run_ranks(self.work, ranks, saves=self.saves)))
        except BaseException as error:
            is_gpus = "CUDA error" in str(error) and "out of memory" not in str(error)
            is_nodes = is_gpus and not isinstance(error, TuningFailed)
            failure = _bad_node(str(error).strip()) if is_nodes else portable(error)
            write_bytes(folder / f"failure-{node}", pickle.dumps(failure))
            return exit_status(error)
        return 0


_NODE = f"{__package__}.node"
