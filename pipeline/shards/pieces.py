"""Write shards as independent pieces. Piece i depends only on the settings and on i, not on which rank writes it.

A piece is a tar, its index and a receipt, written in that order. When all are done, the receipts become the manifest.
"""

import tarfile
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.recfunctions import merge_arrays

from infra.background import prefetch
from infra.errors import UserError
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.files import Location, atomic, read_json, remove_tree, statuses_in, write_json
from infra.storage.lease import HEARTBEAT_SECONDS, InUse, Lease
from infra.telemetry.terminal import progress
from pipeline.folders.manifests import MANIFEST, FileRecord, verify_rewritten
from pipeline.folders.output import RECEIPTS, Output, Share
from pipeline.identity.content import remembered
from pipeline.shards.format import (
    CROP,
    CROP_ROW,
    INDEX_ROW,
    PAYLOADS,
    VALIDATION,
    Example,
    ShardManifest,
    index_name,
    shard_name,
)

Guard = Lease | Share
"""A claim on the output folder. It is checked before each piece is stored."""


@dataclass(frozen=True)
class Pieces:
    output: Output
    total: int
    shard_size: int
    first_validation: int | None = None
    """The pieces from this index on are named as validation shards."""

    def __len__(self) -> int:
        return -(-self.total // self.shard_size)

    @property
    def folder(self) -> Location:
        return self.output.folder

    def name(self, piece: int) -> str:
        if self.first_validation is None or piece < self.first_validation:
            return shard_name(piece)
        return shard_name(piece - self.first_validation, VALIDATION)

    def indices(self, piece: int) -> range:
        return range(self.total)[piece * self.shard_size : (piece + 1) * self.shard_size]

    def size_of(self, pieces: Sequence[int]) -> int:
        return sum(len(self.indices(piece)) for piece in pieces)

    def records(self) -> dict[str, FileRecord]:
        """Return the records, by name, of the finished files that still exist at their full size."""
        # Read the receipts first, because a concurrent commit writes the manifest and then removes them.
        receipts = list(prefetch(partial(read_json, default=[]), _receipts(self.folder), threads=8, depth=16))
        records = []
        if (self.folder / MANIFEST).is_file():
            manifest = self.manifest()
            records = [each.model_copy(update={"stamp": manifest.stamps.get(each.name)}) for each in manifest.files]
        records += [FileRecord(**record) for receipt in receipts for record in receipt]
        newest = {record.name: record for record in records}
        sizes = {name: status.st_size for name, status in statuses_in(self.folder).items()}
        return {name: record for name, record in newest.items() if sizes.get(name) == record.size}

    def check(self) -> None:
        """Raise an error if the folder was made from other settings or inputs, or if one of its files was modified."""
        self.output.check()
        if (self.folder / MANIFEST).is_file():
            manifest, present = self.manifest(), {(each.name, each.sha256) for each in self.records().values()}
            standing = (each for each in manifest.files if (each.name, each.sha256) in present)
            verify_rewritten(self.folder, standing, manifest.remedy)

    def check_content(self, source: str, stamp: Callable[[int], str], content: Callable[[int], str]) -> None:
        """Raise an error if a shard's source files have changed. They are read only if their stamp has changed."""
        records = self.records()
        made = {piece: record for piece in range(len(self)) if (record := records.get(self.name(piece)))}
        stamps = {piece: stamp(piece) for piece, record in made.items() if record.content}
        doubtful = [piece for piece in stamps if stamps[piece] != made[piece].stamp]
        with progress("Comparing shards with their source", len(doubtful), show=len(doubtful) > 20) as advance:
            for piece in doubtful:
                if remembered(stamps[piece], partial(content, piece)) != made[piece].content:
                    raise self.outdated(piece, source)
                advance(1)

    def outdated(self, piece: int, source: str) -> UserError:
        return UserError(
            f"Files in {source} have changed since {self.folder / self.name(piece)} was made from them. "
            "Delete that shard to have it remade, or choose another folder."
        )

    def missing(self) -> list[int]:
        done = self.records().keys()
        return [piece for piece in range(len(self)) if not {self.name(piece), index_name(self.name(piece))} <= done]

    def is_complete(self) -> bool:
        return (self.folder / MANIFEST).is_file() and not _receipts(self.folder) and not self.missing()

    def manifest(self) -> ShardManifest:
        return ShardManifest.read(self.folder, self.output.kind)

    def make(
        self, launcher: Launcher, work: Callable[[list[int], Guard, Rank], None], finish: Callable[[Lease], None]
    ) -> None:
        """Run `work` on each rank's share of the missing pieces. The process that sees all done calls `finish`."""

        def start(pieces: list[int], guard: Guard) -> None:
            if pieces:
                launcher.run_independent(partial(work, pieces, guard), len(pieces))

        if not launcher.part:
            with self.output.claim() as lease:
                start(self.missing(), lease)
                finish(lease)
            return
        task, tasks = launcher.part
        start([piece for piece in self.missing() if piece % tasks == task], self.output.join())
        while not self.missing():
            try:
                with self.output.claim() as lease:
                    return finish(lease)
            except InUse:  # two tasks of a job array finished at the same time
                time.sleep(HEARTBEAT_SECONDS)

    def write(
        self,
        piece: int,
        examples: Iterable[Example],
        guard: Guard,
        made_from: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        """Write one piece. `made_from` is called after the examples are written, and adds fields to its record."""
        from webdataset import TarWriter

        name, member = self.name(piece), PAYLOADS[self.output.kind]
        rows, crops, tokens = [], [], 0
        with atomic(self.folder / name) as file:
            # A fixed mtime makes the tar's bytes reproducible.
            with file.open("wb") as stream, TarWriter(stream, encoder=False, compress=False, mtime=0) as tar:
                for example in examples:
                    tar.write(_members(example, member))
                    rows.append(_index_rows(example))
                    crops += [(len(example.crop), zlib.crc32(example.crop))] if example.crop else []
                    tokens += example.tokens
            with tarfile.open(file) as written:
                offsets, crop_offsets = (
                    [info.offset_data for info in written.getmembers() if info.name.endswith(f".{suffix}")]
                    for suffix in (member, CROP)
                )
            for offset, own in zip(offsets, rows, strict=True):
                own["offset"] += offset
            table = np.concatenate([np.empty(0, INDEX_ROW), *rows])
            if crops:
                own = np.array([(at, *crop) for at, crop in zip(crop_offsets, crops, strict=True)], CROP_ROW)
                table = merge_arrays([table, own], flatten=True)
            text = {"tokens": tokens, "documents": int(table["label"].sum())} if tokens else {}
            shard = FileRecord.of(name, file, count=len(rows), **made_from(), **text)
            guard.check()
        with atomic(self.folder / index_name(name)) as file:
            np.save(file, table)
            index = FileRecord.of(index_name(name), file, count=len(table))
        write_json(self.folder / RECEIPTS / f"{piece:05d}.json", [shard.model_dump(), index.model_dump()])

    def assemble(self, classes: list[str] | None = None) -> ShardManifest:
        """Build the manifest of all pieces, without writing it."""
        records = self.records()
        shards = [records[self.name(piece)] for piece in range(len(self))]
        indexes = [records[index_name(shard.name)] for shard in shards]
        return ShardManifest(
            **dict(self.output.stored()),
            files=[shard.model_copy(update={"stamp": None}) for shard in shards] + indexes,
            stamps={shard.name: shard.stamp for shard in shards if shard.stamp},
            count=sum(shard.count or 0 for shard in shards),
            classes=classes,
        )

    def commit(self, manifest: ShardManifest, lease: Lease) -> None:
        lease.check()
        manifest.write(self.folder)
        remove_tree(self.folder / RECEIPTS)


def _members(example: Example, main: str) -> dict[str, str | bytes]:
    others = {"cls": example.label, "txt": example.text}
    texts = {suffix: str(value).encode() for suffix, value in others.items() if value is not None}
    crop = {CROP: example.crop} if example.crop else {}
    return {"__key__": example.key, main: example.payload, **texts, **crop}


def _index_rows(example: Example) -> np.ndarray:
    """Return an example's index rows, with offsets relative to the start of its payload."""
    blocks = [(0, len(example.payload), example.label or 0)] if example.blocks is None else example.blocks
    payload = memoryview(example.payload)
    return np.array([(at, size, zlib.crc32(payload[at : at + size]), label) for at, size, label in blocks], INDEX_ROW)


def count_receipts(folder: Location) -> int:
    return len(_receipts(folder))


def _receipts(folder: Location) -> list[Location]:
    return list(folder.glob(f"{RECEIPTS}/[0-9]*.json"))
