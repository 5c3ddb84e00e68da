"""Files that appear whole or not at all, and the few operations that differ between a disk and S3."""

import hashlib
import json
import math
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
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
    """Give a local file to write to. When the block ends well, it is made durable and becomes `path`."""
    folder = path.parent if isinstance(path, Path) else Path(tempfile.gettempdir())
    partial = folder / f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.touch(0o666 if isinstance(path, Path) else 0o600)
        mode = partial.stat().st_mode
        yield partial
        if isinstance(path, S3Path):
            path.upload(partial)
            return
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
        _flush(partial)
        partial.replace(path)
        _flush(folder)
    except OSError as error:
        raise write_failed(path if isinstance(path, Path) else f"{path} through {folder}", error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_failed(path: Location | str, error: OSError) -> Fault:
    return Fault(f"Could not write {path}: {error.strerror or error}. Fix that and run the command again.")


def _flush(path: Path) -> None:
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
    """For libraries that open files by name."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="dit-") as folder:
        path.download(copy := Path(folder, path.name))
        yield copy


def statuses_in(folder: Location) -> dict[str, os.stat_result | Status]:
    """Of the files directly in `folder`. On S3 this is one request for a thousand files."""
    if isinstance(folder, S3Path):
        return {name: status for name, status in folder.listing(deep=False).items() if status}
    statuses: dict[str, os.stat_result | Status] = {}
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):  # another writer's partial file, or a broken link
            statuses[file.name] = file.stat()
    return statuses


def version_of(status: os.stat_result | Status) -> int:
    """It changes whenever the file does. The time of modification alone would not: `cp -p` and tar set that."""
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
            partial.unlink(missing_ok=True)


def free_bytes(path: Location) -> float:
    """The free space where `path` is, or would be."""
    if isinstance(path, S3Path):
        return math.inf
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def sha256_of(path: Location) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def short_hash(text: str, digits: int = 8) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:digits]


def subfolders_and_files(folder: Location) -> tuple[list[str], list[str]]:
    """Their names. A folder that is absent or closed to this user has none."""
    if isinstance(folder, S3Path):
        listing = folder.listing(deep=False)
        return [name for name in listing if not listing[name]], [name for name in listing if listing[name]]
    _, subfolders, files = next(os.walk(folder), ("", [], []))
    return subfolders, files
