"""Ranks as processes on this machine."""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from infra.devices import gpu_count
from infra.errors import Fault, UserError
from infra.launch.rank import Rank

Work = Callable[[Rank], None]


def count_ranks(requested: int | None) -> int:
    """One for each GPU, unless told otherwise."""
    gpus = gpu_count()
    if requested and 0 < gpus < requested:
        raise UserError(f"--ranks-per-node is {requested}, but only {gpus} GPUs are visible. Each rank needs its own.")
    return requested or gpus or 1


def launch(work: Work, ranks: int) -> None:
    """Run `work`, which must pickle, on each rank. The first failure stops the rest and is raised here."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo"  # these ranks share a machine, so nothing need listen beyond it
    if ranks == 1:
        _work_as(Rank(), work)
        return
    # The ranks meet through a file, so there is no port for two jobs to collide on.
    with tempfile.TemporaryDirectory(prefix="dit-ranks-") as scratch:
        # Through a file, not a pipe: each start would wait for the new process to import torch and read it.
        (Path(scratch) / "work").write_bytes(pickle.dumps(work))
        context = multiprocessing.get_context("spawn")
        processes = {}
        try:
            for index in range(ranks):
                report, child_end = context.Pipe(duplex=False)
                rank = Rank(index, ranks, index, ranks, f"file://{scratch}/rendezvous")
                process = context.Process(target=_child, args=(rank, Path(scratch) / "work", child_end))
                process.start()
                child_end.close()
                processes[report] = process
            _supervise(list(processes))
        except BaseException:
            for process in processes.values():
                process.kill()
            raise
        finally:
            for process in processes.values():
                process.join()


def _supervise(reports: list[Connection]) -> None:
    running = set(reports)
    while running:
        failures = []
        for report in running.intersection(wait(running)):
            running.remove(report)
            try:
                failures.append(report.recv())
            except EOFError:
                killed = f"Rank {reports.index(report)} was killed, perhaps for lack of memory. Run the command again."
                raise Fault(killed) from None
        for failure in filter(None, failures):
            raise failure


def _child(rank: Rank, work: Path, report: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which stops every rank
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    try:
        torch.set_num_threads(min(rank.cores, torch.get_num_threads()))
        _work_as(rank, pickle.loads(work.read_bytes()))
    except Exception as error:
        error.add_note(f"On rank {rank.index}:\n{traceback.format_exc()}")
        report.send(error)
        threading.Event().wait()  # an exit would break the peers' collectives, and their errors would hide this one
    report.send(None)


def _work_as(rank: Rank, work: Work) -> None:
    if rank.device.type == "cuda":
        torch.cuda.set_device(rank.device)
    work(rank)


def _die_with_launcher() -> None:
    """The launcher holds the output folder's lease, so no rank may outlive it."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
