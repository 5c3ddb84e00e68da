"""Files that appear whole or not at all, and reads that outlast a hiccup of the file system."""

import hashlib
import json
import os
import resource
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from infra.errors import Fault

PARTIAL = ".partial-"
RETRY_WAITS_SECONDS = (0.1, 0.5, 2, 8)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a temporary name to write to. When the block ends well, the file is flushed to disk and becomes `path`."""
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private, whatever the umask
        _flush(partial)
        partial.replace(path)
        _flush(path.parent)
    except OSError as error:
        raise _write_failed(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("ab") as stream:
            yield stream
    except OSError as error:
        raise _write_failed(path, error) from error


def _write_failed(path: Path, error: OSError) -> Fault:
    return Fault(f"Could not write {path}: {error.strerror or error}. Fix that and run the command again.")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, content: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")


def remove_partials(folder: Path) -> None:
    """Delete what killed writers left. Only the holder of the folder's lease may call this."""
    for partial in folder.rglob(f"{PARTIAL}*"):
        partial.unlink(missing_ok=True)


def free_bytes(path: Path) -> int:
    """The free space where `path` is, or would be."""
    return shutil.disk_usage(next(place for place in (path, *path.parents) if place.exists())).free


def sha256_of(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


class RangeReader:
    """Reads byte ranges from many files, from any thread. Files stay open, as opening is slow on Lustre."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def read(self, path: Path, offset: int, size: int) -> bytes:
        for wait in (*RETRY_WAITS_SECONDS, None):
            try:
                # A file object closes with its last user, so no thread can close one under another.
                file = self._open.get(path) or path.open("rb", buffering=0)
                if len(self._open) < self._most_open:
                    self._open[path] = file
                return os.pread(file.fileno(), size, offset)
            except OSError as error:
                self._open.pop(path, None)
                if wait is None:
                    raise Fault(f"Could not read {path}, after several tries: {error.strerror}.") from error
                time.sleep(wait)
        raise AssertionError("the last try returns or raises")
