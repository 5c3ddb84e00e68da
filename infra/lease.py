"""One writer per folder, by heartbeat. File locks and process ids mean nothing across the nodes of a cluster.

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

PREFIX = ".lease-"
HEARTBEAT_SECONDS = 2.0
PATIENCE_SECONDS = 30.0


@dataclass(frozen=True)
class Lease:
    file: Path
    token: str

    def is_held(self) -> bool:
        return _newest(self.file.parent)[1] == self.file and _holder(self.file).get("token") == self.token

    def check(self) -> None:
        """Call this just before committing anything."""
        if not self.is_held():
            raise Fault(f"Another job has taken over {self.file.parent}, so this one stops without saving.")


@contextmanager
def hold(folder: Path) -> Iterator[Lease]:
    lease = _acquire(folder)
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(lease.file)  # needs no space, so it works on a full disk

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield lease
    finally:
        released.set()
        if lease.is_held():
            lease.file.unlink()


def _acquire(folder: Path) -> Lease:
    folder.mkdir(parents=True, exist_ok=True)
    token = uuid.uuid4().hex
    me = {"token": token, "host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
    while True:
        number, previous = _newest(folder)
        if previous and _is_alive(previous):
            holder = _holder(previous)
            raise UserError(
                f"{folder} is in use by process {holder.get('pid')} on {holder.get('host')}. "
                "Stop that job, or choose another folder."
            )
        file = folder / f"{PREFIX}{number + 1}"
        try:
            with file.open("x") as stream:
                json.dump(me | {"started": _start_time(os.getpid())}, stream)
        except FileExistsError:
            continue
        except OSError:
            file.unlink(missing_ok=True)  # on a full disk an empty lease would hold up the next try
            raise
        if previous:
            previous.unlink(missing_ok=True)
        return Lease(file, token)


def _newest(folder: Path) -> tuple[int, Path | None]:
    leases = ((int(file.name.removeprefix(PREFIX)), file) for file in folder.glob(f"{PREFIX}[0-9]*"))
    return max(leases, default=(0, None))


def _holder(file: Path) -> dict:
    try:
        return json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError):  # released, or not yet written
        return {}


def _is_alive(file: Path) -> bool:
    holder = _holder(file)
    if holder.get("machine") == _machine():
        return _start_time(holder["pid"]) == holder["started"]
    # Hosts' clocks differ, so watch the heartbeat move; never compare it with our time.
    deadline = time.monotonic() + PATIENCE_SECONDS
    with suppress(FileNotFoundError):
        first = _last_beat(file)
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 4)
            if _last_beat(file) != first:
                return True
    return False


def _last_beat(file: Path) -> int:
    with file.open("rb") as stream:  # opening makes NFS drop its cached attributes
        return os.fstat(stream.fileno()).st_mtime_ns


def _machine() -> str:
    """Equal for two processes only if a process id means the same to both. Containers may share a host name."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + str(Path("/proc/self/ns/pid").readlink())
    return socket.gethostname()


def _start_time(pid: int) -> float | None:
    """Seconds from boot to the start of a live process. It tells a process from a later one with the same id."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None
