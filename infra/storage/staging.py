"""Copies of files on a node's own disk, made in the background and shared by all its ranks and jobs.

A copy is named by its checksum, and appears only once it has matched it. Nothing is evicted.
"""

import fcntl
import hashlib
import os
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from infra.errors import Fault, UserError
from infra.storage.files import Location
from infra.telemetry.terminal import say

LEFT_FREE_SHARE = 0.1
_CHUNK_BYTES = 8 * 2**20


class Original(NamedTuple):
    path: Location
    size: int
    sha256: str


class Staging:
    """Every rank creates one of these and helps to copy. `copies[i]` is None until file i is on this node."""

    def __init__(self, files: Sequence[Original], scratch: Path, spared_bytes: int = 0) -> None:
        self._spared_bytes = spared_bytes
        self._files, self._folder = files, scratch / f"dit-suite-{os.getuid()}"
        self.copies: list[Path | None] = [None] * len(files)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._stage_all, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._closed.set()

    def discard(self, number: int) -> None:
        """Delete a copy that has gone bad. The next job makes it again."""
        copy, self.copies[number] = self.copies[number], None
        if copy:
            with suppress(OSError):
                copy.unlink()

    def _stage_all(self) -> None:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._folder.lstat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            # First copy what no other rank is copying, and then wait for the rest.
            for lock in (fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_EX):
                for number, file in enumerate(self._files):
                    if self._closed.is_set():
                        return
                    with suppress(BlockingIOError):
                        self.copies[number] = self.copies[number] or self._stage(file, lock)
        except (OSError, Fault, UserError) as error:
            say(f"Staging into {self._folder} has ended, so the other shards are read in place: {error}")

    def _stage(self, file: Original, lock: int) -> Path | None:
        copy = self._folder / file.sha256
        if copy.exists():
            return copy
        with copy.with_suffix(".lock").open("w") as guard:
            fcntl.flock(guard, lock)  # the kernel frees it if the copier is killed
            if not copy.exists():
                partial = copy.with_suffix(".partial")
                try:
                    if not self._copy(file, partial):
                        return None
                    partial.replace(copy)
                finally:
                    partial.unlink(missing_ok=True)
        return copy

    def _copy(self, file: Original, partial: Path) -> bool:
        digest = hashlib.sha256()
        with partial.open("wb") as target:
            disk = shutil.disk_usage(self._folder)
            if disk.free - file.size < LEFT_FREE_SHARE * disk.total + self._spared_bytes:
                return False
            with file.path.open("rb") as source:
                while (chunk := source.read(_CHUNK_BYTES)) and not self._closed.is_set():
                    digest.update(chunk)
                    target.write(chunk)
        return digest.hexdigest() == file.sha256  # a damaged original is read in place, and reported then
