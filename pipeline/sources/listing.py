"""List the files under a folder recursively, in the same order on a disk and on S3."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location, version_of
from infra.storage.s3 import S3Path
from pipeline.folders.output import SETTINGS, is_our_folder
from pipeline.sources.pixels import Unreadable, open_image
from pipeline.sources.source import NO_LABEL, Entry

# A file with one of these suffixes counts as an image even if it does not open, so it is reported and not skipped.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif", ".jxl", ".tga", ".exr", ".psd", ".dng"),
)
# Files with these suffixes are too many or too large to try opening as images.
_OTHER_SUFFIXES = (".xml", ".json", ".csv", ".cls", ".tar", ".zip", ".parquet", ".arrow")
DEEPEST = 100
_HIDDEN = re.compile(r"/(\.|(thumbs\.db|desktop\.ini|__macosx|@eadir|lost\+found)(/|$))", re.IGNORECASE)


def list_images(root: Location) -> tuple[list[Entry], list[Entry]]:
    """Return the images, unlabelled and sorted folder by folder, and the other files."""
    images: list[Entry] = []
    others: list[Entry] = []
    for entry in list_files(root):
        name = entry.name.lower()
        is_image = name.endswith(IMAGE_SUFFIXES) or (not name.endswith(_OTHER_SUFFIXES) and _opens(root / entry.name))
        (images if is_image else others).append(entry)
    return images, others


def list_files(root: Location) -> list[Entry]:
    """List all files. Output folders of dit-suite are not data, so only their settings file is listed."""
    entries = list(_on_s3(root) if isinstance(root, S3Path) else _on_disk(root))
    if ours := tuple(f"{folder}/" for folder in our_folders(root, entries)):
        return [each for each in entries if not each.name.startswith(ours) or each.name.endswith(f"/{SETTINGS}")]
    return entries


def our_folders(root: Location, entries: list[Entry]) -> list[str]:
    folders = (entry.name.removesuffix(f"/{SETTINGS}") for entry in entries if entry.name.endswith(f"/{SETTINGS}"))
    return [folder for folder in folders if is_our_folder(root / folder)]


def is_visible(path: str) -> bool:
    return not _HIDDEN.search(f"/{path}")


def _on_s3(root: S3Path) -> Iterator[Entry]:
    for name, status in sorted(root.listing(deep=True).items(), key=lambda item: item[0].split("/")):
        if status and is_visible(name):
            yield Entry(name, NO_LABEL, status.st_size, version_of(status))


def _on_disk(root: Path) -> Iterator[Entry]:
    def entries_in(item: os.DirEntry) -> list[Entry]:
        files = _walk(item, item.name, (str(root),))
        statuses = ((name, file.stat(follow_symlinks=file.is_file())) for name, file in files)
        return [Entry(name, NO_LABEL, status.st_size, version_of(status)) for name, status in statuses]

    for entries in prefetch(entries_in, _children(str(root)), threads=8, depth=32):
        yield from entries  # a broken symlink is reported later, when it is opened


def _children(folder: str) -> list[os.DirEntry]:
    with os.scandir(folder) as listing:
        return sorted((item for item in listing if is_visible(item.name)), key=lambda item: item.name)


def _walk(item: os.DirEntry, name: str, parents: tuple[str, ...]) -> Iterator[tuple[str, os.DirEntry]]:
    if not item.is_dir():
        if item.is_symlink() and not item.is_file() and not name.lower().endswith(IMAGE_SUFFIXES):
            raise UserError(f"{item.path} is a link to nothing, and may stand for a class. Repair or remove it.")
        yield name, item
        return
    if len(parents) > DEEPEST:
        raise UserError(f"{parents[0]} has folders over {DEEPEST} deep, in {name.partition('/')[0]}. Flatten them.")
    target = os.path.realpath(item.path)
    if target in parents:
        raise UserError(f"{item.path} is a link to a folder that contains it. Remove the link.")
    for child in _children(item.path):
        yield from _walk(child, f"{name}/{child.name}", (*parents, target))


def _opens(file: Location) -> bool:
    if file.is_file():
        with suppress(Unreadable), open_image(file):
            return True
    return False
