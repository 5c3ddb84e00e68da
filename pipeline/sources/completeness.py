"""Detect an interrupted download or extraction, which would otherwise look like a smaller data set."""

import re
from contextlib import suppress
from itertools import pairwise
from pathlib import PurePosixPath

from infra.errors import UserError
from infra.storage.files import Location, read_json
from pipeline.sources import imagenet
from pipeline.sources.source import Entry

_TIMM_INDEX = "_info.json"
_ONE_OF_SO_MANY = re.compile(r"(.*?)\d+-of-(\d+)[^/]*")


def check_fully_unpacked(root: Location, images: list[Entry], packs: list[str]) -> None:
    packed = {PurePosixPath(name).stem for name in filter(_is_class_archive, packs)}
    unpacked = {entry.name.partition("/")[0] for entry in images if packed} & imagenet.labels().keys()
    if unpacked and packed - unpacked:
        raise UserError(f"{root} is only partly unpacked: {min(packed - unpacked)}.tar has no folder. Unpack it too.")


def check_whole_set(root: Location, names: list[str]) -> None:
    """Check that the shards form one complete set. Names may differ only in numbers and a Hugging Face hash."""
    shards = sorted(name for name in names if not _is_class_archive(name))
    if len({re.sub(r"-[0-9a-f]{16}\b|\d+", "", name) for name in shards}) + (len(shards) < len(names)) > 1:
        raise UserError(
            f"{root} holds {shards[0]} and files that are named unlike it, so they are not shards of one set. "
            "Give one file, or a folder of one set. If each is a class, unpack them into class folders."
        )
    check_counts(root, shards)
    if missing := _listed_with(root, shards) - set(shards):
        raise UserError(
            f"{root} lacks {min(missing)}. Finish the download, or to take only a part, move {_TIMM_INDEX} away."
        )
    check_no_gaps(root, shards)


def check_counts(root: Location, shards: list[str]) -> None:
    """Check that shards named like train-00003-of-00080 are as many as their names say."""
    sets: dict[tuple[str, int], list[str]] = {}
    for found in filter(None, map(_ONE_OF_SO_MANY.fullmatch, shards)):
        sets.setdefault((found[1], int(found[2])), []).append(found[0])
    for (_, count), names in sets.items():
        if len(names) != count:
            raise UserError(
                f"{root} has {len(names)} files like {names[0]}, not {count}. "
                "Finish the download, or to take only a part, drop the count from their names."
            )


def check_no_gaps(root: Location, shards: list[str]) -> None:
    for before, after in pairwise(sorted(shards)):
        if _is_a_gap(before, after):
            raise UserError(
                f"{root} has no shard between {before} and {after}. "
                "Finish the download, or to take only a part, number its shards without gaps."
            )


def _is_class_archive(name: str) -> bool:
    return PurePosixPath(name).stem in imagenet.labels()


def _listed_with(root: Location, shards: list[str]) -> set[str]:
    """Return all the files that timm's index lists for the split of these shards."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):  # another program may use that file name
        for split in read_json(root / _TIMM_INDEX, {})["splits"].values():
            if shards[0] in (listed := set(split["filenames"])):
                return listed
    return set()


def _is_a_gap(before: str, after: str) -> bool:
    """Return whether numbers are missing between two names. Only zero-padded ones count, as others may be years."""
    first, second = (re.fullmatch(r"(.*?)(\d+)(\.\w+)", name) for name in (before, after))
    if not (first and second) or first[1] != second[1] or len(first[2]) != len(second[2]):
        return False
    return first[2].startswith("0") and int(second[2]) > int(first[2]) + 1
