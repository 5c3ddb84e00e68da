"""Select one split of a data set. Otherwise splits would be mistaken for classes, or test data be trained on."""

import re
from collections.abc import Collection, Iterable

from infra.errors import UserError
from infra.storage.files import Location, subfolders_and_files
from infra.telemetry.terminal import say
from pipeline.settings.splits import SPLITS, Split, split_of
from pipeline.sources.listing import IMAGE_SUFFIXES
from pipeline.sources.tables import TABLES

KAGGLE = "ILSVRC/Data/CLS-LOC"
PACKS = (".tar", ".zip", *TABLES)
MOST_ILLUSTRATIONS = 10
"""Up to this many images beside a data set's splits or archives are not considered part of it."""
_ORIGINAL = re.compile(r"ILSVRC2012_img_(train|val|test)\.tar")


class Chooser:
    """Selects the requested split, or the training split by default, at each level where a source holds several."""

    def __init__(self, split: Split | None, location: Location) -> None:
        self._asked, self._named = split, split_of(location.name)
        self._location, self._found = location, self._named

    def narrow(self, location: Location) -> Location:
        """Descend to the split's folder or file before listing anything. Kaggle's ImageNet has two million files."""
        if location.is_file():
            return location
        for depth in range(3):
            if (inner := location / KAGGLE.split("/", depth)[-1]).is_dir():
                return self.narrow(inner)
        folders, files = subfolders_and_files(location)
        folders = [name for name in folders if not name.startswith(".") and "devkit" not in name]
        are_original_tars = not folders and any(map(_ORIGINAL.fullmatch, files))
        if not (are_original_tars or self.are_splits(folders, location, beside=files)):
            return location
        packs = [name for name in files if name.lower().endswith(PACKS) and split_of(name)]
        chosen = self.among([*sorted(folders), *sorted(packs)], location)
        # Prefer the original tar, because a folder beside it may be only partly unpacked.
        whole = [*filter(_ORIGINAL.fullmatch, chosen)] or [name for name in chosen if name in folders] or chosen
        return location / whole[0] if len(whole) == 1 else location

    def are_splits(self, folders: Collection[str], place: object, beside: Collection[str] = ()) -> bool:
        """Return whether the folders are splits. A `train` folder may also be a class, or lie among loose images."""
        if folders and sum(name.lower().endswith(IMAGE_SUFFIXES) for name in beside) > MOST_ILLUSTRATIONS:
            return False
        splits = sorted(name for name in folders if name.lower() in SPLITS)
        if len(splits) < len(folders) and len(set(map(split_of, splits))) > 1:
            raise not_classes(place, splits)
        return bool(splits) and len(splits) == len(folders)

    def among(self, names: list[str], place: object) -> list[str]:
        """Return the names that belong to the wanted split, or all names if none of them refers to a split."""
        found = {name: split_of(name) for name in names}
        if not (kinds := set(found.values()) - {None}):
            return names
        if strays := [name for name in names if not found[name]]:
            raise UserError(f"{place} holds splits, and it is not clear which {strays[0]} belongs to. Move it away.")
        # The source's own name is the last resort, since a folder called `birds-test` may hold both splits.
        wanted = self._asked or (self._named if self._named in kinds and "train" not in kinds else "train")
        if wanted not in kinds:
            raise UserError(
                f"{place} has no {wanted} split, only {' and '.join(sorted(map(str, kinds)))}. "
                "Give that split itself, or choose it with --split or --reference-split."
            )
        if len(kinds) > 1:
            say(f"Taking the {wanted} split of {place}.")
        self._found = wanted
        return [name for name in names if found[name] == wanted]

    @property
    def found(self) -> Split | None:
        return self._found

    def among_rows(self, values: Iterable[object], place: object) -> list[int] | None:
        """Return the rows of the wanted split, given a column of splits, or None to keep all rows."""
        splits = [SPLITS.get(str(value).strip().lower()) for value in values]
        if not (kinds := sorted(filter(None, set(splits)))) or (kinds == [self._found] and None in splits):
            return None
        if None in splits:
            raise UserError(
                f"{place} records a split for some of its images, but not for all. Add it, or move those away."
            )
        if len(kinds) == 1 and not self._asked:
            return None
        (wanted,) = self.among([*kinds], place)
        return [row for row, split in enumerate(splits) if split == wanted] if len(kinds) > 1 else None

    def check(self) -> None:
        if self._asked and self._asked != self._found:
            raise UserError(
                f"Nothing in {self._location} is named as its {self._asked} split. "
                "Give that split itself, or the folder above."
            )


def not_classes(place: object, splits: list[str]) -> UserError:
    split = min(splits, key=lambda name: split_of(name) != "train")
    fix = f"Unpack it, and give its {split}" if str(place).lower().endswith(PACKS) else f"Give one: {place}/{split}"
    return UserError(f"{place} holds splits ({', '.join(splits)}), not classes. {fix}.")
