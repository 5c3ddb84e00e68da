"""Pieces as Ray tasks, and gangs through Ray Train."""

import logging
import os
import re
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist

from infra.devices import Hardware
from infra.errors import RankLost, Stopped, UserError, is_users_mistake, likeliest_cause
from infra.launch import stop
from infra.launch.driver import Pool
from infra.launch.jobs import Machines
from infra.launch.launcher import Launcher, Watch, Work
from infra.launch.placement import Placement
from infra.launch.processes import portable
from infra.launch.rank import Rank
from infra.launch.ray import ADDRESS_FILE, has_working_dir
from infra.storage import s3
from infra.telemetry.terminal import say

_ROOM_POLL_SECONDS = 60
_POLL_SECONDS = 0.2
_NO_HEAD = "Start one with `make ray-up`, or set RAY_ADDRESS."


class RayPool(Pool):
    """Only the nodes that have joined count, so an autoscaling cluster needs its `min_workers`."""

    def __init__(self, placement: Placement) -> None:
        _connect(placement)
        shapes = _node_shapes()
        most_gpus = max(gpus for _, gpus in shapes)
        cpus = placement.cpus_for_a_rank(min((cpus // gpus for cpus, gpus in shapes if gpus), default=1))
        self._resources = {"CPU": cpus, "GPU": min(1, most_gpus)}
        slots = _slots(shapes, self._resources)
        self.ranks = (placement.nodes or 1) * (placement.ranks_per_node or most_gpus or 1)
        self.capacity, self._sharers = sum(slots), max(slots)
        if self.ranks > self.capacity:
            raise UserError(
                f"The job needs {self.ranks} ranks, each with {cpus} CPUs{' and a GPU' * bool(most_gpus)}, but the "
                f"Ray cluster has room for {self.capacity}: it has {sum(cpus for cpus, _ in shapes)} CPUs and "
                f"{sum(gpus for _, gpus in shapes)} GPUs. Lower --nodes or --ranks-per-node, or add nodes."
            )

    def likely_hardware(self) -> Hardware:
        return Hardware.typical(gpu=self._resources["GPU"] > 0)

    @cached_property
    def _hardware(self) -> Hardware:
        """Of a worker: the head may have no GPU."""
        return _as_tasks(lambda _: Hardware.here(), [Rank()], self._resources)[0]

    def launcher(self, watch: Watch, slots: Sequence[int] | None) -> Launcher:
        machines = Machines(len(slots) if slots else self.ranks, self._hardware)
        return _Ray(machines, watch, None, self._resources, self._sharers)


def _node_shapes() -> list[tuple[int, int]]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]


def _slots(shapes: list[tuple[int, int]], resources: dict[str, int]) -> list[int]:
    return [min(cpus // resources["CPU"], gpus if resources["GPU"] else cpus) for cpus, gpus in shapes]


def _check_head() -> None:
    """Ray would try a head that has gone for many minutes."""
    address = os.environ.get("RAY_ADDRESS") or (ADDRESS_FILE.read_text().strip() if ADDRESS_FILE.exists() else "")
    if where := re.fullmatch(r"([\w.-]+):(\d+)", address):
        try:
            socket.create_connection((where[1], int(where[2])), timeout=10).close()
        except OSError:
            raise UserError(f"No Ray head answers at {address}. {_NO_HEAD}") from None


def _connect(placement: Placement) -> None:
    if ray.is_initialized():
        return
    _check_head()
    with tempfile.TemporaryDirectory(prefix="dit-code-") as code, stop.deferred():
        environment: dict[str, Any] = {}
        if not has_working_dir():  # Ray keeps this copy for the whole job, so a `git pull` changes no worker
            placement.copy_code(Path(code))
            environment["working_dir"] = code
        try:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", runtime_env=environment, logging_level=logging.ERROR)
        except ConnectionError:
            raise UserError(f"There is no Ray cluster here. {_NO_HEAD}") from None
        finally:
            stop.listen()  # Ray has put in a handler of its own, which exits


@cache
def _check_workers_reach(folder: s3.S3Path) -> None:
    """A rank would take missing credentials for an outage, and wait."""
    reach = ray.remote(num_cpus=0, max_retries=0)(lambda: folder.is_dir())
    try:
        ray.get(reach.remote())
    except ray.exceptions.RayError as error:
        if not is_users_mistake(cause := getattr(error, "cause", error)):
            raise _lost_worker(error) from None
        raise UserError(f"{cause} Ray's workers do not have this shell's: set them before `make ray-up`.") from None


@dataclass(frozen=True)
class _Ray(Launcher):
    resources: dict[str, int]
    sharers: int

    def _watched(self, start: Callable[[Work, int], Any], work: Work, count: int) -> Any:
        for folder in list(s3.listed.values()):
            _check_workers_reach(folder)
        return super()._watched(start, work, count)

    def _start_independent(self, work: Work, count: int) -> list:
        return _as_tasks(work, [Rank(index, count, 0, self.sharers) for index in range(count)], self.resources)

    def _start_distributed(self, work: Work, count: int) -> list:
        board = _new_board()
        fitting: Future[None] = Future()

        def fit() -> None:
            try:
                _fit(partial(_train_worker, work, board, self.sharers), count, self.resources)
                fitting.set_result(None)
            except BaseException as error:
                fitting.set_exception(error)

        with stop.deferred():
            # In a thread, because on the main one Ray Train takes over Ctrl-C, and aborts without saving.
            threading.Thread(target=fit, daemon=True).start()
            next_look = 0.0
            while not fitting.done():
                if time.monotonic() > next_look:
                    next_look = time.monotonic() + _ROOM_POLL_SECONDS
                    if (room := sum(_slots(_node_shapes(), self.resources))) < count:
                        say(f"Waiting for nodes to come back: the cluster has room for {room} of {count} ranks.")
                if stop.is_requested() and not ray.get(board.request_stop.remote()):
                    raise Stopped  # it is still waiting for room
                time.sleep(_POLL_SECONDS)
        failures, results = ray.get(board.reports.remote())
        if lost := fitting.exception():
            failures.append(_lost_worker(lost))
        if failures:
            raise likeliest_cause(failures)
        return [results[index] for index in range(count)]


def _new_board() -> Any:
    """Where a gang's ranks read a stop request and leave their outcomes. Defined here, its process imports no torch."""

    class Board:
        def __init__(self) -> None:
            self._asked = self._started = False
            self._failures: list = []
            self._results: dict = {}

        def request_stop(self) -> bool:
            self._asked = True
            return self._started

        def must_stop(self) -> bool:
            self._started = True
            return self._asked

        def report(self, index: int, failure: BaseException | None, result: Any) -> None:
            self._failures += [failure] if failure else []
            self._results[index] = result

        def reports(self) -> tuple[list, dict]:
            return self._failures, self._results

    beside_driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(Board).options(num_cpus=0, label_selector=beside_driver).remote()


def _fit(worker: Any, count: int, resources: dict[str, int]) -> None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig, TorchTrainer

    class SharedGPUs(Backend):
        share_cuda_visible_devices = True

    class WithoutProcessGroup(TorchConfig):
        """Ray's group names no device, so NCCL takes LOCAL_RANK's, which need not be the GPU that Ray gave the rank."""

        backend_cls = SharedGPUs

    # Checkpoints and restarts are ours, so Ray's folder holds nothing that matters. A reused name would resume.
    with tempfile.TemporaryDirectory(prefix="dit-ray-", ignore_cleanup_errors=True) as folder:
        TorchTrainer(
            lambda: worker(),
            torch_config=WithoutProcessGroup(),
            scaling_config=ScalingConfig(
                num_workers=count, use_gpu=resources["GPU"] > 0, resources_per_worker=resources
            ),
            run_config=RunConfig(name=f"dit-{uuid.uuid4().hex[:8]}", storage_path=folder),
        ).fit()


def _train_worker(work: Work, board: Any, sharers: int) -> None:
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero
    from ray.train.torch import get_device

    def watch_board() -> None:
        with suppress(ray.exceptions.RayError):
            while not ray.get(board.must_stop.remote()):
                time.sleep(_POLL_SECONDS)
        stop.request()

    threading.Thread(target=watch_board, daemon=True).start()
    context = get_context()
    index, count = context.get_world_rank(), context.get_world_size()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if count > 1 and not index else None
    rendezvous = broadcast_from_rank_zero(store and (ray.util.get_node_ip_address(), store.port))
    rank = Rank(index, count, context.get_local_rank(), sharers, rendezvous, get_device().index)
    failure, result = _attempt(work, rank)
    ray.get(board.report.remote(index, failure, result))
    if failure and count > 1 and not isinstance(failure, Stopped):  # so that Ray ends the others, which wait for it
        raise RuntimeError(f"rank {index} failed")


def _attempt(work: Work, rank: Rank) -> tuple[BaseException | None, Any]:
    try:
        return None, work(rank)
    except (Exception, Stopped) as error:
        return portable(error, rank), None


def as_task(resources: dict[str, int]) -> Any:
    """A process keeps the first GPU that it sees, and its memory there, so Ray must not use it for a second task."""
    gpus = resources["GPU"]
    return ray.remote(num_cpus=resources["CPU"], num_gpus=gpus, max_retries=0, max_calls=gpus)(_attempt)


def _as_tasks(work: Work, ranks: list[Rank], resources: dict[str, int]) -> list:
    task = as_task(resources)
    shared = ray.put(work)
    pending = tasks = [task.remote(shared, rank) for rank in ranks]
    try:
        while pending:
            stop.check()
            done, pending = ray.wait(pending, timeout=_POLL_SECONDS)
            for failure, _ in ray.get(done):
                if failure:
                    raise failure
        return [result for _, result in ray.get(tasks)]
    except ray.exceptions.RayError as error:
        raise _lost_worker(error) from None
    finally:
        for unfinished in pending:
            ray.cancel(unfinished, force=True)


def _lost_worker(error: BaseException) -> RankLost:
    return RankLost(f"A Ray worker was lost or had hung. {str(error).strip().splitlines()[-1]}")
