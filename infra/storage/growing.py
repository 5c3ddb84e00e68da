"""Files that grow by small records, such as logs."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from infra.errors import Fault, UserError
from infra.storage.files import Location, write_bytes, write_failed

_UPLOAD_SECONDS = 10
_UPLOAD_BYTES_PER_SECOND = 100_000


class GrowingFile:
    """On a disk, a record is stored when `write` returns.

    S3 cannot append, so there a thread uploads the whole file now and then, and `flush` does so at once.
    `check` is called before anything is stored.
    """

    def __init__(self, path: Location, content: bytes, check: Callable[[], None]) -> None:
        self._path, self._check = path, check
        check()
        write_bytes(path, content)
        if not isinstance(path, Path):
            self._content, self._stored = bytearray(content), len(content)
            self._uploading, self._closed = threading.Lock(), threading.Event()
            threading.Thread(target=self._upload_now_and_then, daemon=True).start()

    def write(self, record: bytes) -> None:
        if not isinstance(self._path, Path):
            self._content += record
            return
        self._check()
        try:
            with self._path.open("ab") as stream:
                stream.write(record)
        except OSError as error:
            raise write_failed(self._path, error) from error

    def flush(self) -> None:
        if isinstance(self._path, Path):
            return
        with self._uploading:
            if len(content := bytes(self._content)) > self._stored:
                self._check()
                self._path.write_bytes(content)
                self._stored = len(content)

    def close(self) -> None:
        """What was not flushed may be lost."""
        if not isinstance(self._path, Path):
            self._closed.set()

    def _upload_now_and_then(self) -> None:
        while not self._closed.wait(max(_UPLOAD_SECONDS, self._stored / _UPLOAD_BYTES_PER_SECOND)):
            with suppress(Fault, UserError):  # the caller's next flush reports a failure that lasts
                self.flush()
