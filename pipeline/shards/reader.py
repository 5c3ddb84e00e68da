"""Reading shards by index, in any order. Memory holds the index and nothing else that grows with the data."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from infra.errors import UserError
from infra.storage import RangeReader
from pipeline.manifests import verify
from pipeline.shards.format import ShardManifest, index_name


class ShardReader:
    """Examples are numbered through the shards in order. Every read is checked against the index's checksum."""

    def __init__(self, folder: Path, manifest: ShardManifest) -> None:
        self._remedy = manifest.remedy
        index_names = [index_name(shard.name) for shard in manifest.shards]
        records = {file.name: file for file in manifest.files}
        verify(folder, map(records.__getitem__, index_names), self._remedy, checksum=True)
        indexes = [np.load(folder / name) for name in index_names]
        self._shards = [folder / shard.name for shard in manifest.shards]
        self._ends = np.cumsum([len(index) for index in indexes])
        self._index = np.concatenate(indexes)
        self._files = RangeReader()

    def __len__(self) -> int:
        return len(self._index)

    @property
    def labels(self) -> np.ndarray:
        return self._index["label"]

    def payloads(self, examples: np.ndarray) -> Iterator[bytes]:
        shards = np.searchsorted(self._ends, examples, side="right").tolist()
        for shard, (offset, size, crc32, _) in zip(shards, self._index[examples].tolist(), strict=True):
            payload = self._files.read(self._shards[shard], offset, size)
            if zlib.crc32(payload) != crc32:
                raise UserError(f"{self._shards[shard]} is damaged at byte {offset:,}. {self._remedy}")
            yield payload
