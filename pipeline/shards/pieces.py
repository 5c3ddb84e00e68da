"""Writing shards as independent pieces. Piece i depends only on the settings and i, never on who wrote it.

A piece is a tar, its index, and last a receipt. When every piece has one, the receipts become the manifest.
"""

import json
import shutil
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from infra.lease import Lease
from infra.storage import atomic, write_json
from pipeline.folders import RECEIPTS, Output
from pipeline.manifests import MANIFEST, FileRecord
from pipeline.shards.format import INDEX_ROW, PAYLOADS, ShardManifest, index_name, shard_name


class Example(NamedTuple):
    key: str
    label: int
    payload: bytes


@dataclass(frozen=True)
class Pieces:
    output: Output
    total: int
    shard_size: int

    def __len__(self) -> int:
        return -(-self.total // self.shard_size)

    @property
    def folder(self) -> Path:
        return self.output.folder

    def indices(self, piece: int) -> range:
        return range(self.total)[piece * self.shard_size : (piece + 1) * self.shard_size]

    def size_of(self, pieces: Sequence[int]) -> int:
        return sum(len(self.indices(piece)) for piece in pieces)

    def records(self) -> dict[str, FileRecord]:
        """By name, the finished files that are still there at their full size."""
        records = self.manifest().files if (self.folder / MANIFEST).exists() else []
        for receipt in (self.folder / RECEIPTS).glob("[0-9]*.json"):
            records += [FileRecord(**record) for record in json.loads(receipt.read_bytes())]
        newest = {record.name: record for record in records}
        return {name: record for name, record in newest.items() if not record.damage(self.folder, checksum=False)}

    def missing(self) -> list[int]:
        done = self.records().keys()
        return [piece for piece in range(len(self)) if not {shard_name(piece), index_name(shard_name(piece))} <= done]

    def is_complete(self) -> bool:
        return (self.folder / MANIFEST).exists() and not (self.folder / RECEIPTS).exists() and not self.missing()

    def manifest(self) -> ShardManifest:
        return ShardManifest.read(self.folder, self.output.kind)

    def write(
        self,
        piece: int,
        examples: Sequence[Example],
        lease: Lease,
        inputs: str | None = None,
        skipped: Sequence[str] = (),
    ) -> None:
        from webdataset import TarWriter

        name, member = shard_name(piece), PAYLOADS[self.output.kind]
        with atomic(self.folder / name) as partial:
            # A fixed time makes the same examples give the same bytes.
            with partial.open("wb") as stream, TarWriter(stream, encoder=False, compress=False, mtime=0) as tar:
                for key, label, payload in examples:
                    tar.write({"__key__": key, "cls": str(label).encode(), member: payload})
            with tarfile.open(partial) as written:
                offsets = [info.offset_data for info in written if info.name.endswith(f".{member}")]
            lease.check()
        rows = [(at, len(e.payload), zlib.crc32(e.payload), e.label) for at, e in zip(offsets, examples, strict=True)]
        with atomic(self.folder / index_name(name)) as partial:
            np.save(partial, np.array(rows, INDEX_ROW))
        records = (
            FileRecord.of(self.folder, name, count=len(examples), inputs=inputs, skipped=skipped),
            FileRecord.of(self.folder, index_name(name), count=len(examples)),
        )
        write_json(self.folder / RECEIPTS / f"{piece:05d}.json", [record.model_dump() for record in records])

    def assemble(self, classes: list[str] | None = None) -> ShardManifest:
        """The manifest of all pieces, not yet written."""
        records = self.records()
        shards = [records[shard_name(piece)] for piece in range(len(self))]
        return ShardManifest(
            kind=self.output.kind,
            settings=self.output.settings,
            files=[*shards, *(records[index_name(shard.name)] for shard in shards)],
            count=sum(shard.count or 0 for shard in shards),
            classes=classes,
        )

    def commit(self, manifest: ShardManifest, lease: Lease) -> None:
        lease.check()
        manifest.write(self.folder)
        shutil.rmtree(self.folder / RECEIPTS, ignore_errors=True)
