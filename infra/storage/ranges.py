"""Reads files by byte range, and tries again if the storage fails briefly."""

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.errors import Fault, retry
from infra.storage.files import Location

RETRY_WAITS_SECONDS = (0.1, 0.5, 2, 8)


class RangeReader:
    """Reads from many files, from any thread. Files stay open, as opening is slow on Lustre."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def read(self, path: Location, offset: int, size: int) -> bytes:
        if not isinstance(path, Path):
            return path.read_range(offset, size)
        try:
            return retry(lambda: self.read_once(path, offset, size), OSError, RETRY_WAITS_SECONDS)
        except OSError as error:
            raise Fault(f"Could not read {path}, after several tries: {error.strerror}.") from error

    def read_once(self, path: Path, offset: int, size: int) -> bytes:
        try:
            # A file object closes with its last user, so no thread can close one under another.
            file = self._open.get(path) or path.open("rb", buffering=0)
            if len(self._open) < self._most_open:
                self._open[path] = file
            return os.pread(file.fileno(), size, offset)
        except OSError:
            self._open.pop(path, None)
            raise
