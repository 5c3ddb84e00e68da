"""From a path to a listed source, in whatever form its images came."""

from pathlib import PurePosixPath

from infra.errors import UserError
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.settings.splits import Split
from pipeline.sources.archives import ArchiveSource
from pipeline.sources.completeness import check_fully_unpacked, check_whole_set
from pipeline.sources.embedded import EmbeddedSource
from pipeline.sources.folders import FolderSource
from pipeline.sources.labels import with_labels
from pipeline.sources.listing import list_images
from pipeline.sources.parquet import ParquetSource
from pipeline.sources.source import Source
from pipeline.sources.splits import MOST_ILLUSTRATIONS, PACKS, Chooser

_COMPRESSED_TARS = (".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst")


def open_source(
    location: Location, split: Split | None = None, labels: Location | None = None, *, labelled: bool = True
) -> Source:
    """`labels` is for ImageNet's flat validation set, and is otherwise looked for beside it."""
    if location == EMBEDDED_SOURCE:
        return EmbeddedSource.load()
    if not location.exists():
        raise UserError(f"{location.absolute()} does not exist. Give a folder, an archive or a Parquet file of images.")
    chooser = Chooser(split, location)
    given = chooser.narrow(location)
    # A file keeps the name that it was given by: in the Hub's cache, it is a link to one without an extension.
    source = (
        _packed(given.parent.resolve() / given.name, {given.name: given.resolve()}, chooser)
        if given.is_file()
        else _in_folder(given.resolve(), chooser)
    )
    chooser.check()
    if not source.entries:
        raise UserError(f"{given} holds no images.")
    return with_labels(source, given, labels) if labelled else source


def _in_folder(root: Location, chooser: Chooser) -> Source:
    images, others = list_images(root)
    packs = {entry.name: entry.size for entry in others if entry.name.lower().endswith(PACKS)}
    check_fully_unpacked(root, images, list(packs))
    # Any other images are the set, and the archives leftovers.
    are_illustrations = len(images) <= MOST_ILLUSTRATIONS and len({PurePosixPath(x.name).parent for x in images}) < 2
    is_packed = are_illustrations and sum(packs.values()) > 2 * sum(entry.size for entry in images)
    unused = [
        entry.name for entry in (others + images if is_packed else others) if not (is_packed and entry.name in packs)
    ]
    compressed = [name for name in unused if name.lower().endswith(_COMPRESSED_TARS) and "devkit" not in name]
    if compressed and (is_packed or not images):
        raise _not_readable(root / compressed[0])
    if unused:
        say(f"Passed over {len(unused):,} files that are not images of the set, such as {root / min(unused)}.")
    if not is_packed:
        return FolderSource(str(root), images, [])
    names = chooser.among(list(packs), root)
    check_whole_set(root, names)
    return _packed(root, {name: root / name for name in names}, chooser)


def _packed(location: Location, files: dict[str, Location], chooser: Chooser) -> Source:
    kinds = {PurePosixPath(name).suffix.lower() for name in files}
    if kinds == {".parquet"}:
        return ParquetSource.of(str(location), list(files.values()))
    if kinds <= {".tar", ".zip"}:
        return ArchiveSource.of(str(location), files, chooser)
    if len(files) > 1:
        raise UserError(f"{location} holds both Parquet files and archives. Give a folder with one kind.")
    raise _not_readable(location)


def _not_readable(file: Location) -> UserError:
    if file.name.lower().endswith(_COMPRESSED_TARS):
        return UserError(f"{file} is compressed as a whole, so ranks cannot share it. Decompress it to a plain .tar.")
    return UserError(f"{file} is a file, but not a .tar, .zip or .parquet. Give one of those, or a folder.")
