"""Files that grow by small records, such as logs. Each calls its `check` before it stores anything."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from infra.errors import Fault, UserError
from infra.storage.files import Location, explaining_write_errors, write_bytes
from infra.storage.s3 import S3Path

_UPLOAD_SECONDS = 10
_UPLOAD_BYTES_PER_SECOND = 100_000


def start_log(path: Location, content: bytes, check: Callable[[], None]) -> "DiskLog | S3Log":
    check()
    write_bytes(path, content)
    return DiskLog(path, check) if isinstance(path, Path) else S3Log(path, content, check)


class DiskLog:
    """A record is stored when `write` returns, so there is nothing to flush or to close."""

    def __init__(self, path: Path, check: Callable[[], None]) -> None:
        self._path, self._check = path, check

    def write(self, record: bytes) -> None:
        self._check()
        with explaining_write_errors(self._path), self._path.open("ab") as stream:
            stream.write(record)

    def flush(self) -> None: ...

    def close(self) -> None: ...


class S3Log:
    """S3 cannot append, so a thread uploads the whole file periodically. What is not flushed may be lost."""

    def __init__(self, path: S3Path, content: bytes, check: Callable[[], None]) -> None:
        self._path, self._check = path, check
        self._content, self._stored = bytearray(content), len(content)
        self._uploading, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._upload_periodically, daemon=True).start()

    def write(self, record: bytes) -> None:
        self._content += record

    def flush(self) -> None:
        with self._uploading:
            if len(content := bytes(self._content)) > self._stored:
                self._check()
                self._path.write_bytes(content)
                self._stored = len(content)

    def close(self) -> None:
        self._closed.set()

    def _upload_periodically(self) -> None:
        while not self._closed.wait(max(_UPLOAD_SECONDS, self._stored / _UPLOAD_BYTES_PER_SECOND)):
            with suppress(Fault, UserError):  # the caller's next flush reports a failure that lasts
                self.flush()
