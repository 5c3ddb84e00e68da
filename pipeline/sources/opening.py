"""From a path to a listed source, in whatever form its images came."""

from pathlib import PurePosixPath

from infra.errors import UserError
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.settings.images import Split
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.sources import imagenet, splits
from pipeline.sources.archives import ArchiveSource
from pipeline.sources.embedded import EmbeddedSource
from pipeline.sources.folders import FolderSource
from pipeline.sources.labels import with_labels
from pipeline.sources.listing import list_images
from pipeline.sources.parquet import ParquetSource
from pipeline.sources.source import Entry, Source

PACKS = (".tar", ".zip", ".parquet")
_COMPRESSED_TARS = (".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst")


def open_source(
    location: Location, split: Split = "train", labels: Location | None = None, *, labelled: bool = True
) -> Source:
    """`labels` is for ImageNet's flat validation set, and is otherwise looked for beside it."""
    if location == EMBEDDED_SOURCE:
        return EmbeddedSource.load()
    if not location.exists():
        raise UserError(f"{location.absolute()} does not exist. Give a folder, an archive or a Parquet file of images.")
    given = splits.narrow(location, split)
    source = _list(given, split)
    if not source.entries:
        raise UserError(f"{given} holds no images.")
    return with_labels(source, given, labels) if labelled else source


def _list(location: Location, split: Split) -> Source:
    root = location.resolve()
    if root.is_file():  # by the name given: in the Hub's cache it is a link to a file without an extension
        return _packed(location, {location.name: root}, split)
    images, others = list_images(root)
    packs = [entry for entry in others if entry.name.lower().endswith(PACKS)]
    _check_fully_unpacked(root, images, packs)
    # Archives beside their own contents are leftovers, and a picture beside a data set's files is its logo.
    is_packed = sum(entry.size for entry in packs) > 2 * sum(entry.size for entry in images)
    unused = {entry.name for entry in others}
    if is_packed:
        unused = unused - {entry.name for entry in packs} | {entry.name for entry in images}
    if unused:
        say(f"Passed over {len(unused):,} files that are not images of the set, such as {root / min(unused)}.")
    if is_packed:
        return _packed(
            location, {name: root / name for name in splits.among_files([x.name for x in packs], split, root)}, split
        )
    if not images and (compressed := [name for name in unused if name.lower().endswith(_COMPRESSED_TARS)]):
        raise _not_readable(root / min(compressed))
    return FolderSource(str(root), images, [])


def _packed(location: Location, files: dict[str, Location], split: Split) -> Source:
    kinds = {PurePosixPath(name).suffix.lower() for name in files}
    if kinds == {".parquet"}:
        return ParquetSource.of(
            str(location.absolute() if location.is_file() else location.resolve()), list(files.values())
        )
    if kinds <= {".tar", ".zip"}:
        return ArchiveSource.of(str(location.absolute() if location.is_file() else location.resolve()), files, split)
    if len(files) > 1:
        raise UserError(f"{location} holds both Parquet files and archives. Give a folder with one kind.")
    raise _not_readable(location)


def _not_readable(file: Location) -> UserError:
    if file.name.lower().endswith(_COMPRESSED_TARS):
        return UserError(f"{file} is compressed as a whole, so ranks cannot share it. Decompress it to a plain .tar.")
    return UserError(f"{file} is a file, but not a .tar, .zip or .parquet. Give one of those, or a folder.")


def _check_fully_unpacked(root: Location, images: list[Entry], packs: list[Entry]) -> None:
    packed = {stem for entry in packs if (stem := PurePosixPath(entry.name).stem) in imagenet.labels()}
    unpacked = {entry.name.partition("/")[0] for entry in images if packed} & imagenet.labels().keys()
    if unpacked and packed - unpacked:
        raise UserError(f"{root} is only partly unpacked: {min(packed - unpacked)}.tar has no folder. Unpack it too.")
