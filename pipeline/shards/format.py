"""The on-disk layout of a folder of shards."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from infra.errors import UserError
from infra.storage.files import Location
from pipeline.folders.manifests import MANIFEST, FileRecord, Kind, Manifest, Stored, verify, verify_rewritten
from pipeline.folders.output import SETTINGS
from pipeline.identity.content import fingerprint

INDEX_ROW = np.dtype([("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("label", "<i4")])
"""An index row has the position and checksum of an example's main tar member (its moments or PNG), and its label."""
CROP_ROW = np.dtype([("crop_offset", "<u8"), ("crop_size", "<u4"), ("crop_crc32", "<u4")])
"""In latent shards that hold the crops, each index row goes on with these."""
CROP = "crop.npy"

PAYLOADS: dict[Kind, str] = {"latents": "moments.npy", "tokens": "tokens.npy", "samples": "png", "texts": "tokens.npy"}
VALIDATION = "validation"
_WRITERS: dict[Kind, str] = {
    "latents": "dit encode",
    "tokens": "dit tokenize",
    "samples": "dit sample",
    "texts": "dit sample",
}


class Example(NamedTuple):
    key: str
    label: int | None
    payload: bytes
    text: str | None = None
    blocks: Sequence[tuple[int, int, int]] | None = None
    """The offset, size and label of each index row. By default, one row covers the whole payload."""
    tokens: int = 0
    crop: bytes | None = None


def shard_name(piece: int, prefix: str = "shard") -> str:
    return f"{prefix}-{piece:05d}.tar"


def index_name(shard: str) -> str:
    return shard.removesuffix(".tar") + ".index.npy"


class ShardManifest(Manifest, frozen=True):
    count: int
    classes: list[str] | None = None
    """The class names, indexed by label."""
    stamps: dict[str, str] = {}  # noqa: RUF012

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

    @classmethod
    def read_whole(cls, folder: Location, kind: Kind) -> Self:
        """Read the manifest, and check that no shard is missing or extra. This skips most checksums; see `verify`."""
        manifest = cls.read(folder, kind)
        if strays := {file.name for file in folder.glob("[!.]*.tar")} - {shard.name for shard in manifest.shards}:
            raise UserError(f"{folder / min(strays)} is not in the manifest, so it is of other samples. Move it away.")
        verify(folder, manifest.shards, manifest.remedy, checksum=False)
        verify_rewritten(folder, manifest.shards, manifest.remedy)
        return manifest

    def split(self, validation: bool) -> list[FileRecord]:
        return [shard for shard in self.shards if shard.name.startswith(VALIDATION) == validation]

    @property
    def identity(self) -> str:
        """A hash of the shards' bytes."""
        return fingerprint([shard.sha256 for shard in self.shards])

    @property
    def remedy(self) -> str:
        return (
            f"Restore it, or delete it and run the same `{_WRITERS[self.kind]}` again, which remakes only that shard."
        )


def read_in_order(folder: Location, manifest: ShardManifest) -> Iterator[dict]:
    """Yield each example's members. Verify the files first, since a tar truncated at a header ends silently."""
    # WebDataset(path) would treat the path as a URL, expanding braces and running `pipe:` commands.
    from webdataset.tariterators import group_by_keys, tar_file_expander

    for shard in manifest.shards:
        with (folder / shard.name).open("rb") as stream:
            yield from group_by_keys(tar_file_expander([{"url": shard.name, "stream": stream}]))


def to_npy(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), np.ascontiguousarray(array))
    return buffer.getvalue()
