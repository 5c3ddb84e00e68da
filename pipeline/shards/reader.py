"""Random access to shards. Only the index is held in memory; nothing else grows with the data set."""

import hashlib
import io
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location
from infra.storage.ranges import RangeReader
from infra.storage.staging import Original, Staging
from infra.telemetry import gauges
from pipeline.folders.manifests import FileRecord
from pipeline.shards.format import INDEX_ROW, ShardManifest, index_name

_REQUESTS_AT_ONCE = 32


class ShardReader:
    """Reads examples by their position across all shards, and verifies each against the checksum in the index."""

    def __init__(self, folder: Location, manifest: ShardManifest, shards: list[FileRecord] | None = None) -> None:
        shards = manifest.shards if shards is None else shards
        self._folder, self._remedy = folder, manifest.remedy
        records = {file.name: file for file in manifest.files}
        index_records = [records[index_name(shard.name)] for shard in shards]
        indexes = list(prefetch(self._read_index, index_records, threads=8, depth=16))
        self._shards = [Original(folder / shard.name, shard.size, shard.sha256) for shard in shards]
        self._ends = np.cumsum([len(index) for index in indexes])
        self._index = np.concatenate([index for index in indexes if len(index)] or [np.empty(0, INDEX_ROW)])
        self._files = RangeReader()
        self._requests = None if isinstance(folder, Path) else ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        self._staging: Staging | None = None

    def __len__(self) -> int:
        return len(self._index)

    @property
    def labels(self) -> np.ndarray:
        return self._index["label"]

    @property
    def sizes(self) -> np.ndarray:
        return self._index["size"]

    @contextmanager
    def staged_in(self, scratch: Path, spared_bytes: int = 0) -> Iterator[Staging]:
        """Copy the shards to node-local scratch in the background, and read each from its copy once that is ready."""
        with Staging(self._shards, scratch, spared_bytes) as staging:
            self._staging = staging
            gauges.show(staged_share=lambda: 1 - staging.copies.count(None) / len(staging.copies))
            yield staging

    def payloads(self, examples: np.ndarray, prefix: str = "") -> Iterator[bytes]:
        """Read each example's main member, or the one whose columns in the index begin with `prefix`."""
        shards = np.searchsorted(self._ends, examples, side="right").tolist()
        rows = self._index[examples][[prefix + column for column in ("offset", "size", "crc32")]].tolist()
        if self._requests and not (self._staging and all(self._staging.copies[shard] for shard in shards)):
            return self._requests.map(self._payload, shards, rows)
        return map(self._payload, shards, rows)

    def _payload(self, shard: int, row: tuple[int, int, int]) -> bytes:
        offset, size, crc32 = row
        if self._staging and (copy := self._staging.copies[shard]):
            with suppress(OSError):
                if zlib.crc32(payload := self._files.read_once(copy, offset, size)) == crc32:
                    return payload
            self._staging.discard(shard)
        original = self._shards[shard].path
        if zlib.crc32(payload := self._files.read(original, offset, size)) != crc32:
            raise UserError(f"{original} is damaged at byte {offset:,}. {self._remedy}")
        return payload

    def _read_index(self, record: FileRecord) -> np.ndarray:
        file = self._folder / record.name
        with suppress(FileNotFoundError):
            if hashlib.sha256(content := file.read_bytes()).hexdigest() == record.sha256:
                return np.load(io.BytesIO(content))
        raise UserError(f"{file} is missing or does not match its checksum. {self._remedy}")
