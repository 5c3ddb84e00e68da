"""Runs ranks as processes on this machine.

`torch.multiprocessing.spawn` would import PyTorch in the parent, and reports a rank's error only as text.
"""

import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from infra.errors import Fault, RankLost, Stopped
from infra.launch import stop
from infra.launch.rank import Rank, Work

CONTEXT = multiprocessing.get_context("spawn")  # a fork would inherit this process's CUDA context and threads
_POLL_SECONDS = 0.1


def run_ranks(work: Work, ranks: Sequence[Rank], *, saves: bool = True) -> list:
    """Run `work` in a process for each rank. If it `saves`, a stop request is forwarded, and else it kills them."""
    with tempfile.TemporaryDirectory(prefix="dit-ranks-") as scratch, stop.deferred() if saves else nullcontext():
        # The work goes through a file. With a pipe, each start would wait for the new process to import torch.
        (Path(scratch) / "work").write_bytes(pickle.dumps(work))
        children: dict[Connection, tuple[Rank, BaseProcess]] = {}
        try:
            for rank in ranks:
                # Ranks of one machine meet through a file, so there is no port for two jobs to collide on.
                rank = replace(rank, rendezvous=rank.rendezvous or Path(scratch, "rendezvous"))
                report, child_end = CONTEXT.Pipe(duplex=False)
                process = CONTEXT.Process(target=_child, args=(rank, Path(scratch) / "work", child_end))
                process.start()
                child_end.close()
                children[report] = (rank, process)
            return _supervise(children, saves)
        except BaseException:
            for _, child in children.values():
                child.kill()
            raise
        finally:
            for _, child in children.values():
                child.join()


def _supervise(children: dict[Connection, tuple[Rank, BaseProcess]], saves: bool) -> list:
    results: dict[Connection, Any] = {}
    forwarded = False
    while running := children.keys() - results.keys():
        if not saves:
            stop.check()
        elif stop.is_requested() and not forwarded:
            forwarded = True
            for report in running:
                os.kill(children[report][1].pid or os.getpid(), signal.SIGUSR2)
        failures = []
        for report in running.intersection(wait(running, _POLL_SECONDS)):
            try:
                failure, results[report] = report.recv()
            except EOFError:
                stop.check()
                raise RankLost(
                    f"Rank {children[report][0].index} was killed, perhaps for lack of memory, or had hung."
                ) from None
            failures.append(failure)
        for failure in filter(None, failures):
            raise failure
    return [results[report] for report in children]


def _child(rank: Rank, work: Path, report: Connection) -> None:
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    try:
        stop.listen()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the launcher too, which passes it on
        import torch

        torch.set_num_threads(min(rank.cores, torch.get_num_threads()))
        result = pickle.loads(work.read_bytes())(rank)
        stop.request()  # so that a late signal raises nothing
    except (Exception, Stopped) as error:
        stop.request()
        report.send((picklable(error, rank), None))
        threading.Event().wait()  # an exit would break the peers' collectives, and their errors would hide this one
    report.send((None, result))


def picklable(error: BaseException, rank: Rank | None = None) -> BaseException:
    """Prepare an error for another process, with the rank's traceback. Some libraries' errors cannot be unpickled."""
    if rank:
        error.add_note(f"On rank {rank.index}:\n{traceback.format_exc()}")
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return Fault("".join(traceback.format_exception(error)))


def _die_with_launcher() -> None:
    """The launcher holds the output folder's lease, so no rank may outlive it."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os._exit(1)
