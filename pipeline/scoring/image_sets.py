"""Open images for scoring from sample shards, an .npz file or an image source."""

import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, islice, pairwise
from typing import IO, Any

import numpy as np
import torch

from dit.metrics.frechet import Gaussian
from dit.metrics.inception_score import CHUNK
from dit.randomness import RowRandom
from infra.background import prefetch
from infra.devices import cpu_cores
from infra.errors import UserError
from infra.storage.files import Location
from infra.telemetry.terminal import progress
from pipeline.folders.manifests import verify
from pipeline.folders.output import is_our_folder
from pipeline.identity.content import fingerprint, remembered
from pipeline.settings.images import EncodeSettings
from pipeline.settings.splits import Split
from pipeline.shards.format import ShardManifest
from pipeline.shards.images import read_images
from pipeline.sources.opening import open_source
from pipeline.sources.pixels import Unreadable, centre_crop
from pipeline.sources.source import Source
from pipeline.sources.splits import PACKS

_MOST_SAMPLES = 50_000  # a larger set must be a reference, so the order of its remaining images does not matter
_STORED_STATISTICS = {"pooled": ("mu", "sigma"), "spatial": ("mu_s", "sigma_s")}


def _nothing_to_check(count: int) -> None:
    pass


def _fixed_identity(identity: str, count: int) -> str:
    return identity


@dataclass(frozen=True, eq=False)
class ImageSet:
    """Images to score. The set is picklable, so the rank that scores it does not have to list it again."""

    location: Location
    count: int
    size: int | None
    identity: Callable[[int], str]
    """Returns a content hash for the first n images."""
    images: Callable[[int], Iterator[np.ndarray]]
    """Yields the first n images, each uint8 (size, size, 3)."""
    settings: dict[str, Any] | None = None
    """The sampling settings, if they are known."""
    statistics: dict[str, Gaussian] = field(default_factory=dict)
    """Precomputed statistics of the 2015 Inception over a whole data set, as in ADM's reference files."""
    check: Callable[[int], object] = _nothing_to_check
    """Raises an error, before any long work starts, if one of the first n images cannot be opened."""


def open_image_set(
    location: Location, crop: int | None, leave_out: Collection[str] = (), split: Split | None = None
) -> ImageSet:
    """Open any of the three forms. The options apply to image sources, which need a `crop` unless square and equal."""
    if location.suffix == ".npz" and not location.exists():
        raise UserError(f"{location} does not exist. docs/evaluation.md says where to download ADM's reference files.")
    is_npz = location.is_file() and not location.name.lower().endswith(PACKS)
    if not (is_npz or is_our_folder(location) or any(location.glob("shard-*.index.npy"))):
        return _from_source(location, crop, leave_out, split)
    if split:
        raise UserError(f"{location} has no splits. Leave --reference-split out.")
    return _from_npz(location) if is_npz else _from_shards(location)


def _from_shards(folder: Location) -> ImageSet:
    manifest = ShardManifest.read_whole(folder, "samples")
    images = partial(_shard_images, folder, manifest)
    identity, check = partial(_fixed_identity, manifest.identity), partial(_check_shards, folder, manifest)
    return ImageSet(folder, manifest.count, manifest.settings["size"], identity, images, manifest.settings, check=check)


def _check_shards(folder: Location, manifest: ShardManifest, count: int) -> None:
    verify(folder, manifest.shards, manifest.remedy, checksum=True)


def _shard_images(folder: Location, manifest: ShardManifest, count: int) -> Iterator[np.ndarray]:
    return (pixels for pixels, _ in islice(read_images(folder, manifest), count))


def _from_source(location: Location, crop: int | None, leave_out: Collection[str], split: Split | None) -> ImageSet:
    source = open_source(location, split, None)
    # Shuffle, because folders are sorted by class. That would lower the Inception Score and bias any subset.
    order = RowRandom.of(torch.arange(len(source.entries)), "scoring order").keys.argsort(stable=True).tolist()
    order = [index for index in order if source.entries[index].name not in leave_out]
    size = len(_read(source, location, crop, order[0], crop))
    identity = partial(_source_identity, source, order, size)
    images = partial(_source_images, source, partial(_read, source, location, crop, size=size), order)
    return ImageSet(location, len(order), size, identity, images, check=partial(_check_source, source, order))


def _source_identity(source: Source, order: list[int], size: int, count: int) -> str:
    """Hash the images in blocks of the default shard size, whose hashes are cached if the source has been encoded."""
    blocks = list(batched(sorted(order[:count]), EncodeSettings().shard_size))
    contents = []
    with progress("Hashing images", len(blocks), show=len(blocks) > 20) as advance:
        for block in blocks:
            contents.append(remembered(source.stamp(block), partial(source.read_content, block)))
            advance(1)
    return fingerprint(contents, size, source.upright, len(order))


def _check_source(source: Source, order: list[int], count: int) -> None:
    if unreadable := source.unreadable(order[:count]):
        raise _refusal(unreadable)


def _source_images(
    source: Source, read: Callable[[int], np.ndarray], order: list[int], count: int
) -> Iterator[np.ndarray]:
    """Read in shuffled order. A source may reorder only within an Inception Score chunk, so chunks stay random."""
    bounds = [*range(0, min(count, _MOST_SAMPLES + 1), CHUNK), count]
    indices = (index for start, stop in pairwise(bounds) for index in source.in_reading_order(order[start:stop]))
    return prefetch(read, indices, threads=min(cpu_cores(), 16), depth=256)


def _read(source: Source, location: Location, crop: int | None, index: int, size: int | None) -> np.ndarray:
    try:
        with source.open(index) as image:
            size = size or image.width
            if not crop and image.size != (size, size):
                raise UserError(
                    f"{location / source.entries[index].name} is {image.width} x {image.height}, but samples must "
                    "be squares of one size. Give --size to crop them all as training images are cropped."
                )
            return centre_crop(image, size, upright=source.upright)
    except Unreadable as error:
        raise _refusal(str(error)) from None


def _refusal(unreadable: str) -> UserError:
    return UserError(f"Cannot read {unreadable}. Replace or remove what is broken.")


def _from_npz(file: Location) -> ImageSet:
    try:
        with file.open("rb") as content, zipfile.ZipFile(content) as archive:
            members = {name.removesuffix(".npy") for name in archive.namelist()}
            identity = fingerprint([(member.filename, member.CRC, member.file_size) for member in archive.infolist()])
            statistics = {
                name: Gaussian(*(torch.from_numpy(np.load(archive.open(f"{key}.npy"))).double() for key in keys))
                for name, keys in _STORED_STATISTICS.items()
                if set(keys) <= members
            }
            count, size = 0, None
            if "arr_0" in members:
                with archive.open("arr_0.npy") as stream:
                    count, size = _read_header(stream, file)
            elif not statistics:
                raise UserError(f"{file} has neither images, `arr_0`, nor statistics, `mu` and `sigma`.")
    except (zipfile.BadZipFile, ValueError, EOFError):
        raise UserError(f"{file} is not a whole .npz file. Give one, sample shards or a folder of images.") from None
    return ImageSet(
        file, count, size, partial(_fixed_identity, identity), partial(_npz_images, file), statistics=statistics
    )


def _npz_images(file: Location, count: int) -> Iterator[np.ndarray]:
    """Stream the images, since 50,000 of them at 256 px take 10 GB."""
    try:
        with file.open("rb") as content, zipfile.ZipFile(content) as archive, archive.open("arr_0.npy") as stream:
            _, size = _read_header(stream, file)
            for _ in range(count):
                yield np.frombuffer(stream.read(size * size * 3), np.uint8).reshape(size, size, 3)
    except (zipfile.BadZipFile, ValueError) as error:
        raise UserError(f"{file} is damaged ({error}). Copy it again.") from None


def _read_header(stream: IO[bytes], file: Location) -> tuple[int, int]:
    np.lib.format.read_magic(stream)
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype != np.uint8 or len(shape) != 4 or shape[1:] != (shape[1], shape[1], 3) or fortran_order:
        raise UserError(f"`arr_0` in {file} is {dtype} {shape}. It must be uint8 (N, size, size, 3), in C order.")
    return shape[0], shape[1]
