"""Atomic writes, and the few other operations that differ between a disk and S3."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from infra.background import prefetch
from infra.errors import Fault
from infra.storage.s3 import S3Path, Status

Location = Path | S3Path
PARTIAL = ".partial-"


def locate(text: str) -> Location:
    if text.lower().startswith("s3://"):
        return S3Path.parse(text)
    if "://" in text or text.lower().startswith("s3:"):
        raise ValueError("it must be a path or start with s3://")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise ValueError("there is no such user's home folder") from None


@contextmanager
def atomic(path: Location) -> Iterator[Path]:
    """Yield a local file to write to. If the block succeeds, that file is made durable and becomes `path`."""
    if isinstance(path, S3Path):
        with explaining_write_errors(f"{path} through {gettempdir()}"), TemporaryDirectory(prefix="dit-") as folder:
            (partial := Path(folder, f"{PARTIAL}upload{path.suffix}")).touch()
            yield partial
            path.upload(partial)
        return
    partial = path.parent / f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}"
    try:
        with explaining_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)  # safetensors makes its files private, whatever the umask
            _fsync(partial)
            partial.replace(path)
            _fsync(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def explaining_write_errors(path: Location | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise Fault(f"Could not write {path}: {cause}. Fix that and run the command again.") from error


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_bytes(path: Location, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_json(path: Location, content: Any) -> None:
    write_bytes(path, (json.dumps(content, indent=1, allow_nan=False) + "\n").encode())


def read_json(path: Location, default: Any) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return default


@contextmanager
def local_copy(path: Location) -> Iterator[Path]:
    """Yield a local path with the file's content, for libraries that open files by name."""
    if isinstance(path, Path):
        yield path
        return
    with TemporaryDirectory(prefix="dit-") as folder:
        path.download(copy := Path(folder, path.name))
        yield copy


def statuses_in(folder: Location) -> dict[str, os.stat_result | Status]:
    """Return the status of each file directly in `folder`. On S3 this takes one request for a thousand files."""
    if isinstance(folder, S3Path):
        return {name: status for name, status in folder.listing(deep=False).items() if status}
    statuses: dict[str, os.stat_result | Status] = {}
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):  # another writer's partial file, or a broken link
            statuses[file.name] = file.stat()
    return statuses


def version_of(status: os.stat_result | Status) -> int:
    """Return a number that changes whenever the file does. The mtime alone would not, as `cp -p` and tar set it."""
    return hash((status.st_mtime_ns, status.st_ctime_ns, status.st_ino))


def remove_tree(folder: Location) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        list(prefetch(lambda name: (folder / name).unlink(), folder.listing(deep=True), threads=8, depth=16))


def remove_partials(folder: Location, spare: Callable[[str], bool]) -> None:
    """Delete what killed writers left, except under names to `spare`. Only the lease's holder may call this."""
    if isinstance(folder, S3Path):
        folder.abort_uploads(spare)
        return
    for partial in folder.rglob(f"{PARTIAL}*"):
        if not spare(str(partial.relative_to(folder))):
            # safetensors fills a temporary file of its own beside ours, which may hold gigabytes.
            others = partial.parent.glob(".tmp??????") if partial.suffix == ".safetensors" else ()
            for file in (*others, partial):
                file.unlink(missing_ok=True)


def free_bytes(path: Location) -> float:
    """Return the free space of the file system that holds `path`, which need not exist yet."""
    if isinstance(path, S3Path):
        return math.inf
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def sha256_of(path: Location) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def short_hash(text: str, digits: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:digits]


def subfolders_and_files(folder: Location) -> tuple[list[str], list[str]]:
    """List the names in a folder. Both lists are empty if it is missing or unreadable."""
    if isinstance(folder, S3Path):
        listing = folder.listing(deep=False)
        return [name for name in listing if not listing[name]], [name for name in listing if listing[name]]
    _, subfolders, files = next(os.walk(folder), ("", [], []))
    return subfolders, files
