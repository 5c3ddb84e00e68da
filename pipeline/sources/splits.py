"""One split of a data set that came with several. Joined, they would pass for classes, or be trained on."""

import re
from collections.abc import Collection

from infra.errors import UserError
from infra.storage.files import Location, subfolders_and_files
from infra.telemetry.terminal import say
from pipeline.settings.images import Split
from pipeline.settings.site import SPLITS

KAGGLE = "ILSVRC/Data/CLS-LOC"


def split_of(name: str) -> Split | None:
    """By a word in it, as in `validation-00003.parquet`."""
    found = {SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLITS}
    return found.pop() if len(found) == 1 else None


def among_folders(names: Collection[str], split: Split, place: object) -> str | None:
    """The one to enter, if they are nothing but splits."""
    if not names or not all(name.lower() in SPLITS for name in names):
        return None
    (chosen, *others) = among_files(sorted(names), split, place)
    if others:
        raise UserError(f"{place} holds both {chosen} and {others[0]}. Give one of them.")
    return chosen


def among_files(names: list[str], split: Split, place: object) -> list[str]:
    """A lone split is taken as it is, unless another was asked for by name."""
    found = {name: split_of(name) for name in names}
    kinds = set(found.values()) - {None}
    if not kinds or (len(kinds) == 1 and split == "train"):
        return names
    if split not in kinds:
        raise UserError(
            f"{place} has no {split} split, only {' and '.join(sorted(map(str, kinds)))}. Choose with --split."
        )
    if None in found.values():
        stray = next(name for name in names if not found[name])
        raise UserError(f"{place} holds several splits, and it is not clear which {stray} belongs to. Move it away.")
    if len(kinds) > 1:
        say(f"Taking the {split} split of {place}.")
    return [name for name in names if found[name] == split]


def narrow(location: Location, split: Split) -> Location:
    """Before anything is listed: Kaggle's download has two million files."""
    if location.is_file():
        return location
    for depth in range(3):
        if (inner := location / KAGGLE.split("/", depth)[-1]).is_dir():
            return narrow(inner, split)
    folders, files = subfolders_and_files(location)
    original = sorted(name for name in files if re.fullmatch(r"ILSVRC2012_img_(train|val|test)\.tar", name))
    if original and not any(re.fullmatch(r"n\d{8}", name) for name in folders):
        return location / among_files(original, split, location)[0]
    chosen = among_folders(
        [name for name in folders if not name.startswith(".") and "devkit" not in name], split, location
    )
    return location / chosen if chosen else location
