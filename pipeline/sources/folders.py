"""Images in folders: one folder for each class, or any tree where labels do not matter."""

import csv
import os
import re
from contextlib import AbstractContextManager

from PIL import Image

from infra.errors import UserError
from infra.storage.files import Location, locate
from infra.telemetry.terminal import say
from pipeline.settings.site import EMBEDDED_SOURCE, SPLIT_NAMES
from pipeline.sources.embedded import EmbeddedSource
from pipeline.sources.listing import list_images
from pipeline.sources.pixels import open_image
from pipeline.sources.source import DATA, Entry, Source


class FolderSource(Source):
    def open(self, index: int) -> AbstractContextManager[Image.Image]:
        return open_image(locate(self.location) / self.entries[index].name)


def open_source(location: Location, *, labelled: bool = True) -> Source:
    if location == EMBEDDED_SOURCE:
        return EmbeddedSource.load()
    if not location.is_dir():
        problem = "is a file" if location.exists() else "does not exist"
        raise UserError(
            f"{location.absolute()} {problem}. Give a folder of images{', one folder for each class' * labelled}."
        )
    root = location.resolve()
    groups: dict[str, list[Entry]] = {}
    images, passed_over = list_images(root)
    for image in images:
        groups.setdefault(image.name.partition("/")[0] if "/" in image.name else "", []).append(image)
    if passed_over:
        say(f"Passed over {len(passed_over):,} files that are not images, such as {root / min(passed_over)}.")
    if not groups:
        raise UserError(f"{location} holds no images. If they are in archives, unpack those first.")
    if not labelled:
        return FolderSource(str(root), [entry for group in groups.values() for entry in group], [])
    _check_layout(location, groups)
    classes, labels = _label(list(groups))
    entries = [Entry(e.name, labels[name], e.size, e.modified_ns) for name, group in groups.items() for e in group]
    return FolderSource(str(root), entries, classes)


def _check_layout(location: Location, groups: dict[str, list[Entry]]) -> None:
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
