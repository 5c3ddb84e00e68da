"""What a folder of shards looks like on disk."""

from typing import Self

import numpy as np

from infra.errors import UserError
from infra.storage.files import Location
from pipeline.folders import SETTINGS
from pipeline.manifests import MANIFEST, FileRecord, Kind, Manifest, Stored, fingerprint

INDEX_ROW = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("label", "<i4")])
"""An example's main member (its moments or its PNG): where it lies in the tar, and its checksum."""

PAYLOADS: dict[Kind, str] = {"latents": "moments.npy", "samples": "png"}
_WRITERS: dict[Kind, str] = {"latents": "dit encode", "samples": "dit sample"}


def shard_name(piece: int) -> str:
    return f"shard-{piece:05d}.tar"


def index_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index.npy"


class ShardManifest(Manifest, frozen=True):
    count: int
    classes: list[str] | None = None
    """Names by label."""

    @classmethod
    def read(cls, folder: Location, kind: Kind) -> Self:
        if (folder / MANIFEST).is_file():
            return cls.from_file(folder / MANIFEST, kind)
        if (folder / SETTINGS).is_file():
            Stored.from_file(folder / SETTINGS, kind)
            raise UserError(f"{folder} is incomplete. Run the same `{_WRITERS[kind]}` again to finish it.")
        if inner := min((str(shard.parent) for shard in folder.glob(f"*/{shard_name(0)}")), default=None):
            raise UserError(f"{folder} holds no shards itself. Did you mean {inner}?")
        problem = "has no manifest" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Give a folder that `{_WRITERS[kind]}` wrote.")

    @property
    def shards(self) -> list[FileRecord]:
        return [file for file in self.files if file.name.endswith(".tar")]

    @property
    def identity(self) -> str:
        return fingerprint([shard.sha256 for shard in self.shards])

    @property
    def remedy(self) -> str:
        return (
            f"Restore it, or delete it and run the same `{_WRITERS[self.kind]}` again, which remakes only that shard."
        )
