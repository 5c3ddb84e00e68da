"""Images in folders: one folder for each class, or any tree where labels do not matter."""

import csv
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from PIL import Image

from infra.background import ahead
from infra.errors import UserError
from infra.telemetry.terminal import say
from pipeline.settings.site import EMBEDDED_SOURCE, SPLIT_NAMES
from pipeline.sources.embedded import EmbeddedSource
from pipeline.sources.pixels import Unreadable, open_image
from pipeline.sources.source import DATA, Entry, Source

# A file named like this is an image even if it does not open: it must be reported, not passed over.
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif", ".jxl", ".tga", ".exr", ".psd", ".dng"),
)
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found"}


class FolderSource(Source):
    def open(self, index: int) -> AbstractContextManager[Image.Image]:
        return open_image(Path(self.location, self.entries[index].name))


def open_source(location: Path, *, labelled: bool = True) -> Source:
    if location == EMBEDDED_SOURCE:
        return EmbeddedSource.load()
    if not location.is_dir():
        problem = "is a file" if location.exists() else "does not exist"
        raise UserError(
            f"{location.absolute()} {problem}. Give a folder of images{', one folder for each class' * labelled}."
        )
    root = location.resolve()
    groups = _images_by_top_folder(root)
    if not groups:
        raise UserError(f"{location} holds no images. If they are in archives, unpack those first.")
    if not labelled:
        return FolderSource(str(root), [entry for group in groups.values() for entry in group], [])
    _check_layout(location, groups)
    classes, labels = _label(list(groups))
    entries = [Entry(e.name, labels[name], e.size, e.modified_ns) for name, group in groups.items() for e in group]
    return FolderSource(str(root), entries, classes)


def _check_layout(location: Path, groups: dict[str, list[Entry]]) -> None:
    """A source given one level too high or too low would otherwise be encoded with wrong labels."""
    if "" in groups:
        raise UserError(
            f"{location / groups[''][0].name} is in no class folder. "
            "Give the folder that holds one folder for each class, with every image inside one of them."
        )
    nested = [name for name, group in groups.items() if _has_several_folders(group)]
    splits = [name for name in nested if SPLIT_NAMES.intersection(re.findall("[a-z]+", name.lower()))]
    if {name.lower() for name in groups} <= SPLIT_NAMES:
        splits = list(groups)
    if splits and 2 * len(splits) >= len(groups):
        split = min(splits, key=lambda name: "train" not in name.lower())
        raise UserError(f"{location} holds splits ({', '.join(splits)}), not classes. Give one: {location / split}.")
    if len(groups) == 1 and nested:
        raise UserError(
            f"{location} holds one folder, which holds several. If those are the classes, give {location / nested[0]}. "
            "If all its images are of one class, move them out of their subfolders."
        )


def _has_several_folders(group: list[Entry]) -> bool:
    """The entries are sorted, so the first and the last tell."""
    first, last = (entry.name.split("/") for entry in (group[0], group[-1]))
    return len(first) > 2 and len(last) > 2 and first[1] != last[1]


def _label(folders: list[str]) -> tuple[list[str], dict[str, int]]:
    """Labels follow the sorted names, but folders named by ImageNet's wnids keep their true labels, 0 to 999."""
    with (DATA / "imagenet-classes.tsv").open(encoding="utf-8") as table:
        imagenet = {row["wnid"]: row["name"] for row in csv.DictReader(table, delimiter="\t")}
    others = [name for name in folders if name not in imagenet]
    if not others:
        return list(imagenet.values()), {wnid: label for label, wnid in enumerate(imagenet)}
    if len(others) < len(folders) / 2:  # renumbering would shift ImageNet's labels without a word
        raise UserError(f"Most folders are ImageNet classes, but `{others[0]}` is not one. Move it out of the source.")
    names = [os.fsencode(name).decode(errors="replace") for name in folders]
    return names, {name: label for label, name in enumerate(folders)}


def _images_by_top_folder(root: Path) -> dict[str, list[Entry]]:
    """Sorted by name. Images directly in `root` are under ""."""
    passed_over: list[str] = []

    def images_in(item: os.DirEntry) -> list[Entry]:
        images = []
        for name, file in _walk(item, item.name, (str(root),)):
            if name.lower().endswith(_IMAGE_SUFFIXES) or _opens(file):
                status = file.stat(follow_symlinks=file.is_file())  # a broken link is reported when it is opened
                images.append(Entry(name, 0, status.st_size, status.st_mtime_ns))
            else:
                passed_over.append(name)
        return images

    groups: dict[str, list[Entry]] = {}
    items = _children(str(root))
    for item, images in zip(items, ahead(images_in, items, threads=8, depth=32), strict=True):
        if images:
            groups.setdefault(item.name if item.is_dir() else "", []).extend(images)
    if passed_over:
        say(f"Passed over {len(passed_over):,} files that are not images, such as {root / min(passed_over)}.")
    return groups


def _children(folder: str) -> list[os.DirEntry]:
    with os.scandir(folder) as listing:
        visible = (item for item in listing if not item.name.startswith(".") and item.name.lower() not in _LITTER)
        return sorted(visible, key=lambda item: item.name)


def _walk(item: os.DirEntry, name: str, parents: tuple[str, ...]) -> Iterator[tuple[str, os.DirEntry]]:
    if not item.is_dir():
        if item.is_symlink() and not item.is_file() and not name.lower().endswith(_IMAGE_SUFFIXES):
            raise UserError(f"{item.path} is a link to nothing, and may stand for a class. Repair or remove it.")
        yield name, item
        return
    target = os.path.realpath(item.path)
    if target in parents:
        raise UserError(f"{item.path} is a link to a folder that contains it. Remove the link.")
    for child in _children(item.path):
        yield from _walk(child, f"{name}/{child.name}", (*parents, target))


def _opens(file: os.DirEntry) -> bool:
    if file.is_file():
        with suppress(Unreadable), open_image(Path(file.path)):
            return True
    return False
