"""Runs independent pieces as Ray tasks, and distributed jobs through Ray Train.

Ray's retries are not used: a restart must plan again from the newest checkpoint, and never follow a user's mistake.
"""

import logging
import os
import re
import socket
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import ray

from infra.background import in_thread
from infra.devices import Hardware
from infra.errors import RankLost, Stopped, UserError, is_users_mistake, likeliest_cause
from infra.launch import stop
from infra.launch.jobs import Job
from infra.launch.launcher import Launcher, Machines
from infra.launch.placement import Placement
from infra.launch.processes import picklable
from infra.launch.rank import Rank, Work, open_store
from infra.launch.ray import ADDRESS_FILE, has_working_dir
from infra.storage import s3
from infra.telemetry.terminal import say

_ROOM_POLL_SECONDS = 60
_POLL_SECONDS = 0.2
_NO_HEAD = "Start one with `make ray-up`, or set RAY_ADDRESS."


@dataclass(frozen=True, kw_only=True)
class RayLauncher(Launcher):
    resources: dict[str, int]
    """The CPUs and GPUs of one rank."""
    slots_per_node: int
    strategy: str = "PACK"

    @classmethod
    def create(cls, placement: Placement) -> Self:
        """Only the nodes that have joined count, so an autoscaling cluster needs its `min_workers`."""
        _connect(placement)
        shapes = _node_shapes()
        most_gpus = max(gpus for _, gpus in shapes)
        cpus = placement.cpus_for_a_rank(min((cpus // gpus for cpus, gpus in shapes if gpus), default=1))
        resources = {"CPU": cpus, "GPU": min(1, most_gpus)}
        slots = _slots(shapes, resources)
        ranks, room = (placement.nodes or 1) * (placement.ranks_per_node or most_gpus or 1), sum(slots)
        if ranks > room:
            raise UserError(
                f"The job needs {ranks} ranks, each with {cpus} CPUs{' and a GPU' * bool(most_gpus)}, but the "
                f"Ray cluster has room for {room}: it has {sum(cpus for cpus, _ in shapes)} CPUs and "
                f"{sum(gpus for _, gpus in shapes)} GPUs. Lower --nodes or --ranks-per-node, or add nodes."
            )
        guess = Machines(ranks, Hardware.typical(gpu=most_gpus > 0))
        return cls(placement=placement, machines=guess, capacity=room, resources=resources, slots_per_node=max(slots))

    def for_job(self, job: Job, slots: Sequence[int] | None = None) -> Self:
        launcher = replace(super().for_job(job, slots), strategy="STRICT_PACK" if job.most_ranks else self.strategy)
        if not job.uses_gpu:
            return replace(launcher, resources=self.resources | {"GPU": 0})
        return replace(launcher, machines=launcher.machines._replace(hardware=self._worker_hardware))

    @cached_property
    def _worker_hardware(self) -> Hardware:
        """Ask a worker, because the head may have no GPU."""
        return _as_tasks(lambda _: Hardware.here(), [Rank()], self.resources)[0]

    def _start(self, work: Work, count: int, distributed: bool) -> list:
        for folder in list(s3.listable.values()):
            _check_workers_reach(folder)
        if not distributed:
            return _as_tasks(work, [Rank(i, count, 0, self.slots_per_node) for i in range(count)], self.resources)
        mailbox = _start_mailbox()
        with stop.deferred():
            # On the main thread, Ray Train would take over Ctrl-C and abort without saving.
            worker = partial(_train_worker, work, mailbox, self.slots_per_node)
            fit = in_thread(_fit, worker, count, self.resources, self.strategy)
            next_check = 0.0
            while wait([fit], _POLL_SECONDS).not_done:
                if time.monotonic() > next_check:
                    next_check = time.monotonic() + _ROOM_POLL_SECONDS
                    if (room := sum(_slots(_node_shapes(), self.resources))) < count:
                        say(f"Waiting for nodes to come back: the cluster has room for {room} of {count} ranks.")
                if stop.is_requested() and not ray.get(mailbox.request_stop.remote()):
                    raise Stopped  # no rank has started, so there is nothing to save
        outcomes = ray.get(mailbox.outcomes.remote())
        failures = [failure for failure, _ in outcomes.values() if failure]
        if lost := fit.exception():
            failures.append(_lost_worker(lost))
        if failures:
            raise likeliest_cause(failures)
        return [outcomes[index][1] for index in range(count)]


def _node_shapes() -> list[tuple[int, int]]:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]


def _slots(shapes: list[tuple[int, int]], resources: dict[str, int]) -> list[int]:
    return [min(cpus // resources["CPU"], gpus if resources["GPU"] else cpus) for cpus, gpus in shapes]


def _check_head() -> None:
    """Fail at once if the head is gone. Ray would keep trying it for many minutes."""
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
            stop.listen()  # Ray has installed a signal handler of its own, which exits


@cache
def _check_workers_reach(folder: s3.S3Path) -> None:
    """Check the workers' S3 credentials first, because a rank would take missing ones for an outage, and wait."""
    reach = ray.remote(num_cpus=0, max_retries=0)(lambda: folder.is_dir())
    try:
        ray.get(reach.remote())
    except ray.exceptions.RayError as error:
        if not is_users_mistake(cause := getattr(error, "cause", error)):
            raise _lost_worker(error) from None
        raise UserError(f"{cause} Ray's workers do not have this shell's: set them before `make ray-up`.") from None


def _start_mailbox() -> Any:
    """Start the actor from which ranks read a stop request, and to which they report. Ray Train offers neither."""

    class Mailbox:  # a local class is pickled by value, so the actor imports neither this module nor PyTorch
        def __init__(self) -> None:
            self._is_stopping = self._has_started = False
            self._outcomes: dict[int, tuple] = {}

        def request_stop(self) -> bool:
            self._is_stopping = True
            return self._has_started

        def must_stop(self) -> bool:
            self._has_started = True
            return self._is_stopping

        def report(self, index: int, outcome: tuple) -> None:
            self._outcomes[index] = outcome

        def outcomes(self) -> dict[int, tuple]:
            return self._outcomes

    beside_driver = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(Mailbox).options(num_cpus=0, label_selector=beside_driver).remote()


def _fit(worker: Callable[[], None], count: int, resources: dict[str, int], strategy: str) -> None:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.backend import Backend, BackendConfig
    from ray.train.torch import TorchTrainer

    class SharedGPUs(Backend):
        share_cuda_visible_devices = True

    class WithoutProcessGroup(BackendConfig):
        """TorchConfig's group names no device, so NCCL would take LOCAL_RANK's, which need not be the rank's GPU."""

        backend, backend_cls = "none", SharedGPUs

    # After a preemption Ray would by default call `worker` again, from the step at which it began.
    no_restarts = FailureConfig(max_preemption_failures=0)
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # no rank asks it, and its actor is slow to start
    # Checkpoints are ours, so Ray's folder holds nothing that matters. A reused name would resume.
    with tempfile.TemporaryDirectory(prefix="dit-ray-", ignore_cleanup_errors=True) as folder:
        TorchTrainer(
            lambda: worker(),
            torch_config=WithoutProcessGroup(),
            scaling_config=ScalingConfig(
                num_workers=count,
                use_gpu=resources["GPU"] > 0,
                resources_per_worker=resources,
                placement_strategy=strategy,
            ),
            run_config=RunConfig(name=f"dit-{uuid.uuid4().hex[:8]}", storage_path=folder, failure_config=no_restarts),
        ).fit()


def _train_worker(work: Work, mailbox: Any, local_count: int) -> None:
    from ray.train import get_context
    from ray.train.collective import broadcast_from_rank_zero
    from ray.train.torch import get_device

    def wait_for_stop() -> None:
        with suppress(ray.exceptions.RayError):
            while not ray.get(mailbox.must_stop.remote()):
                time.sleep(_POLL_SECONDS)
        stop.request()

    in_thread(wait_for_stop)
    context = get_context()
    index, count = context.get_world_rank(), context.get_world_size()
    store = open_store() if count > 1 and not index else None
    rendezvous = broadcast_from_rank_zero((ray.util.get_node_ip_address(), store.port) if store else None)
    rank = Rank(index, count, context.get_local_rank(), local_count, rendezvous, get_device().index)
    failure, result = _attempt(work, rank)
    ray.get(mailbox.report.remote(index, (failure, result)))
    if failure and count > 1 and not isinstance(failure, Stopped):  # so that Ray ends the others, which wait for it
        raise RuntimeError(f"rank {index} failed")


def _attempt(work: Work, rank: Rank) -> tuple[BaseException | None, Any]:
    try:
        return None, work(rank)
    except (Exception, Stopped) as error:
        return picklable(error, rank), None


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
