"""Detect the format of the images at a path, and list them as a `Source`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location, subfolders_and_files
from infra.telemetry.terminal import say
from pipeline.folders.output import is_our_folder
from pipeline.identity.content import fingerprint, remembered
from pipeline.results.paper import IMAGENET_IMAGES
from pipeline.settings.images import Labelling
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.settings.splits import Split, split_of
from pipeline.sources import imagenet
from pipeline.sources.archives import ArchiveSource
from pipeline.sources.completeness import check_fully_unpacked, check_whole_set
from pipeline.sources.embedded import EmbeddedSource
from pipeline.sources.fields import Fields
from pipeline.sources.folders import FolderSource
from pipeline.sources.labels import unlabelled, with_labels
from pipeline.sources.listing import list_images, our_folders
from pipeline.sources.rows import RowSource
from pipeline.sources.side_files import files_beside, is_standard, may_be_a_table, rows_beside, rows_in_tables
from pipeline.sources.source import Entry, Source
from pipeline.sources.splits import MOST_ILLUSTRATIONS, PACKS, Chooser
from pipeline.sources.tables import TABLES, is_scratch

_COMPRESSED_TARS = (".tgz", ".tar.gz", ".tar.xz", ".tar.bz2", ".tar.zst")


class _Listed(NamedTuple):
    source: Source
    fields: Callable[[], Fields]


def open_source(location: Location, split: Split | None = None, labelling: Labelling | None = Labelling()) -> Source:
    """List the images at `location`. If `labelling` is None, labels are not looked up."""
    if location == EMBEDDED_SOURCE:
        if labelling and any(labelling._replace(unlabelled=False)):
            raise UserError(f"{location} has labels of its own. Leave out the setting that says where they come from.")
        embedded = EmbeddedSource.load()
        return unlabelled(embedded) if labelling and labelling.unlabelled else embedded
    if not location.exists():
        raise UserError(f"{location.absolute()} does not exist. Give a folder, an archive or a Parquet file of images.")
    chooser = Chooser(split, location)
    given = chooser.narrow(location)
    # Keep the file name as given. In the Hub's cache, it is a symlink to a file without an extension.
    source, read_fields = (
        _packed(given.parent.resolve() / given.name, {given.name: given.resolve()}, chooser)
        if given.is_file()
        else _in_folder(given.resolve(), chooser)
    )
    if not source.entries:
        raise UserError(f"{given} holds no images.")
    try:
        fields = read_fields()
    except UserError as problem:
        fields = Fields(str(given), {}, problem=str(problem))
    if (rows := chooser.among_rows(fields.splits(), fields.place)) is not None:
        source, fields = source.subset(rows), fields.subset(rows)
    chooser.check()
    # For ImageNet, ignore EXIF orientation, as the paper's loader and the reference statistics do.
    is_imagenet = imagenet.has_imagenet_name(source.entries[0].name) or len(source.entries) == IMAGENET_IMAGES
    source = replace(source, upright=not is_imagenet)
    return with_labels(source, given, labelling, fields) if labelling else source


def _in_folder(root: Location, chooser: Chooser) -> _Listed:
    if is_our_folder(root) and not is_our_folder(root, "samples"):
        raise UserError(f"{root} was written by dit-suite, and is no source of images. Give the images themselves.")
    images, others = list_images(root)
    if not images and (ours := [name for name in our_folders(root, others) if is_our_folder(root / name, "samples")]):
        raise UserError(f"{root} is not itself a folder of images or samples. Did you mean {root / ours[0]}?")
    packs = {entry.name: entry.size for entry in others if _is_pack(entry.name)}
    check_fully_unpacked(root, images, list(packs))
    # A few loose images beside much larger archives are illustrations. Otherwise the loose images are the data set.
    are_illustrations = len(images) <= MOST_ILLUSTRATIONS and len({PurePosixPath(x.name).parent for x in images}) < 2
    is_packed = are_illustrations and sum(packs.values()) > 2 * sum(entry.size for entry in images)
    unused = [
        entry.name for entry in (others + images if is_packed else others) if not (is_packed and entry.name in packs)
    ]
    compressed = [name for name in unused if name.lower().endswith(_COMPRESSED_TARS) and "devkit" not in name]
    if compressed and (is_packed or not images):
        raise _not_readable(root / compressed[0])
    if unused := [name for name in unused if not (may_be_a_table(name) or name.endswith((".cls", ".json")))]:
        say(f"Passed over {len(unused):,} files that are not images of the set, such as {root / min(unused)}.")
    if not is_packed:
        return _Listed(FolderSource(str(root), images, []), partial(_fields_in, root, images, others, chooser))
    names = chooser.among(list(packs), root)
    check_whole_set(root, names)
    return _packed(root, {name: root / name for name in names}, chooser)


def _is_pack(name: str) -> bool:
    return name.lower().endswith(PACKS) and not is_scratch(name) and not is_standard(name)


def _fields_in(root: Location, images: list[Entry], others: list[Entry], chooser: Chooser) -> Fields:
    """Collect the images' metadata. The label table of a split may be in the parent of the split's folder."""
    if not images or not (others or chooser.found):
        return Fields(str(root), {})
    above = subfolders_and_files(root.parent)[1] if split_of(root.name) else []
    names, other_names = ([f"{root.name}/{entry.name}" for entry in each] for each in (images, others))
    tables = {name: (root.parent / name).read_bytes for name in (*other_names, *above) if may_be_a_table(name)}
    rows, used = rows_in_tables(names, tables, chooser.found, root.parent)
    if rows:
        return Fields.of_rows(", ".join(str(root.parent / name) for name in used[:3]), rows)
    by_name = dict(zip(other_names, others, strict=True))
    if sides := files_beside(names, by_name):
        stamp = fingerprint("beside", len(names), [(index, *by_name[name]) for index, name in sides.items()])
        contents = prefetch(lambda name: (root.parent / name).read_bytes(), sides.values(), threads=16, depth=64)
        rows = remembered(stamp, partial(rows_beside, len(names), sides, contents))
    return Fields.of_rows(str(root), rows, from_sidecars=True)


def _packed(location: Location, files: dict[str, Location], chooser: Chooser) -> _Listed:
    kinds = {PurePosixPath(name).suffix.lower() for name in files}
    if kinds <= set(TABLES):
        in_rows, fields = RowSource.of(str(location), list(files.values()))
        return _Listed(in_rows, lambda: fields)
    if kinds <= {".tar", ".zip"}:
        return _Listed(*ArchiveSource.of(str(location), files, chooser))
    if len(files) > 1:
        raise UserError(f"{location} holds both tables and archives. Give a folder with one kind.")
    raise _not_readable(location)


def _not_readable(file: Location) -> UserError:
    if file.name.lower().endswith(_COMPRESSED_TARS):
        return UserError(f"{file} is compressed as a whole, so ranks cannot share it. Decompress it to a plain .tar.")
    return UserError(f"{file} is a file, but not a .tar, .zip, .parquet or .arrow. Give one of those, or a folder.")
