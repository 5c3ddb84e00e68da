"""A lease with a heartbeat gives a folder one writer. File locks and process ids mean nothing across nodes or on S3.

Leases are numbered files, `.lease-N`, each created exclusively, and the highest number holds. So of two successors
to a dead holder only one wins, and a holder that was merely stalled finds out at its next `check`.
"""

import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from infra.errors import Fault, UserError
from infra.storage.files import Location
from infra.storage.s3 import S3Path

PREFIX = ".lease-"
HEARTBEAT_SECONDS = 2.0
TIMEOUT_SECONDS = 30.0
_released_tokens: set[str] = set()
"""This process has released these leases. Their files are still there if the storage was down at the time."""


class InUse(UserError):
    pass


@dataclass(frozen=True)
class Lease:
    file: Location
    token: str

    def is_held(self) -> bool:
        return _newest(self.file.parent)[1] == self.file and _holder(self.file).get("token") == self.token

    def check(self) -> None:
        """Call this just before committing anything."""
        if not self.is_held():
            raise Fault(f"Another job has taken over {self.file.parent}, so this one stops without saving.")


@contextmanager
def hold(folder: Location) -> Iterator[Lease]:
    lease = _acquire(folder)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(Exception):  # whatever went wrong, a heartbeat that ended would give away a live run's folder
                if isinstance(lease.file, S3Path):
                    lease.file.refresh()
                else:
                    os.utime(lease.file)  # needs no space, so it works on a full disk

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield lease
    finally:
        released.set()
        _released_tokens.add(lease.token)
        if lease.is_held():
            lease.file.unlink()


def seems_held(folder: Location) -> bool:
    """Answer at once by trusting the hosts' clocks, which is good enough for display and for early refusals."""
    with suppress(FileNotFoundError):
        if file := _newest(folder)[1]:
            alive = _known_liveness(_holder(file))
            return time.time() - _last_beat(file) / 1e9 < 4 * TIMEOUT_SECONDS if alive is None else alive
    return False


def _acquire(folder: Location) -> Lease:
    token = uuid.uuid4().hex
    me = {"token": token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
    content = json.dumps(me | {"started": _start_time(os.getpid())} | _slurm_attempt()).encode()
    while True:
        number, previous = _newest(folder)
        if previous and _is_alive(previous):
            holder = _holder(previous)
            job = f" (Slurm job {holder['job']})" if holder.get("job") else ""
            raise InUse(
                f"{folder} is in use by process {holder.get('pid')} on {holder.get('host')}{job}. "
                "Stop that job, or choose another folder."
            )
        file = folder / f"{PREFIX}{number + 1}"
        try:
            _create(file, content)
        except FileExistsError:
            if _holder(file).get("token") != token:  # it is ours if a request was sent twice
                continue
        if previous:
            previous.unlink(missing_ok=True)
        return Lease(file, token)


def _create(file: Location, content: bytes) -> None:
    if isinstance(file, S3Path):
        file.write_bytes(content, IfNoneMatch="*")
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    stream = file.open("xb")
    try:
        with stream:
            stream.write(content)
    except OSError:
        file.unlink(missing_ok=True)  # on a full disk an empty lease would hold up the next try
        raise


def _newest(folder: Location) -> tuple[int, Location | None]:
    leases = ((int(file.name.removeprefix(PREFIX)), file) for file in folder.glob(f"{PREFIX}[0-9]*"))
    return max(leases, default=(0, None))


def _holder(file: Location) -> dict:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # released, or not yet written
        return {}


def _known_liveness(holder: dict) -> bool | None:
    """Return whether the holder is alive, or None if only its heartbeat can tell."""
    me = _slurm_attempt()
    if holder.get("token") in _released_tokens:
        return False
    if me and holder.get("job") == me["job"] and holder["restarts"] < me["restarts"]:
        return False
    return _start_time(holder["pid"]) == holder["started"] if holder.get("machine") == _machine() else None


def _is_alive(file: Location) -> bool:
    if (known := _known_liveness(_holder(file))) is not None:
        return known
    # Hosts' clocks differ, so watch the heartbeat move; never compare it with our time.
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with suppress(FileNotFoundError):
        first = _last_beat(file)
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 4)
            if _last_beat(file) != first:
                return True
    return False


def _last_beat(file: Location) -> int:
    if isinstance(file, S3Path):
        return file.stat().st_mtime_ns
    with file.open("rb") as stream:  # opening makes NFS drop its cached attributes
        return os.fstat(stream.fileno()).st_mtime_ns


def _slurm_attempt() -> dict:
    """Identify this start of a Slurm job, so that a requeued job need not wait for its own earlier lease."""
    job = os.environ.get("SLURM_JOB_ID")
    return {"job": job, "restarts": int(os.environ.get("SLURM_RESTART_COUNT", 0))} if job else {}


def _machine() -> str:
    """Identify the namespace of process ids. The host name would not do, as containers may share it."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    return socket.gethostname()


def _start_time(pid: int) -> float | None:
    """Return a live process's start in seconds after boot, which tells it from a later one with the same id."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None
