"""List the images in archives. A tar has no table of contents, so listing takes a read per image and is cached."""

import json
import os
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from infra.background import prefetch
from infra.errors import Fault, UserError
from infra.storage.files import Location, atomic
from infra.storage.ranges import RangeReader
from infra.telemetry.terminal import progress, say
from pipeline.identity.content import fingerprint, stamp_of
from pipeline.settings.site import cache_folder
from pipeline.sources import imagenet
from pipeline.sources.fields import Row
from pipeline.sources.listing import IMAGE_SUFFIXES, is_visible
from pipeline.sources.members import IN_A_TAR, Member, read_member, tar_members, zip_members
from pipeline.sources.side_files import files_beside, may_be_a_table, rows_beside, webdataset_key
from pipeline.sources.source import NO_LABEL

_ARCHIVES = (".tar", ".zip")
_READERS = 16
_LONGEST_LABEL_BYTES = 18
_CACHE_VERSION = 3


class Contents(NamedTuple):
    names: list[str]
    labels: np.ndarray
    places: np.ndarray
    """For each image, its archive's index and its `Member` fields after the name."""
    rows: list[Row]
    """For each image, the metadata from its sidecar file. The list is empty if no image has any."""
    tables: list[list]
    """For each file that may be a label table, its archive's index and its `Member` fields."""


class _Part(NamedTuple):
    """An archive, or a tar nested in one."""

    number: int
    file: Location
    folder: str
    """The folder that the archive stands for, if it is named after a wnid or nested in another archive."""
    is_zip: bool = False
    within: Member | None = None


def contents_of(files: dict[str, Location]) -> Contents:
    cache = cache_folder() / "contents" / f"{fingerprint(_CACHE_VERSION, list(files), stamp_of(*files.values()))}.npz"
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(cache) as stored:
        names = os.fsdecode(stored["names"].tobytes()).split("\0")[:-1]
        return Contents(names, stored["labels"], stored["places"], *json.loads(stored["rows"].tobytes()))
    found = _read([_whole(number, name, file) for number, (name, file) in enumerate(files.items())])
    names = [name for each in found for name in each.names]
    labels, places = np.concatenate([each.labels for each in found]), np.concatenate([each.places for each in found])
    has_rows = any(each.rows for each in found)
    rows = [row for each in found for row in each.rows or [{}] * len(each.names)] if has_rows else []
    tables = [table for each in found for table in each.tables]
    texts = {"names": os.fsencode("\0".join([*names, ""])), "rows": json.dumps([rows, tables], default=str).encode()}
    arrays: dict[str, Any] = {name: np.frombuffer(text, np.uint8) for name, text in texts.items()}
    with suppress(Fault), atomic(cache) as file:
        np.savez(file, labels=labels, places=places, **arrays)
    return Contents(names, labels, places, rows, tables)


def _whole(number: int, name: str, file: Location) -> _Part:
    stem = PurePosixPath(name).stem
    return _Part(number, file, f"{stem}/" if stem in imagenet.labels() else "", name.lower().endswith(".zip"))


def _read(parts: list[_Part]) -> list[Contents]:
    found, inner = [], []
    with progress("Listing archives", len(parts), show=len(parts) > 100) as advance:
        for contents, tars in prefetch(_list, parts, threads=_READERS, depth=2 * _READERS):
            found.append(contents)
            inner += tars
            advance(1)
    return found + _read(inner) if inner else found


def _list(part: _Part) -> tuple[Contents, list[_Part]]:
    number, file, folder, is_zip, within = part
    place = f"{file}: {within.name}" if within else str(file)
    start, size = (within.offset, within.size) if within else (0, file.stat().st_size)
    with file.open("rb", buffering=0) if isinstance(file, Path) else file.open("rb") as stream:
        listed = zip_members(stream, place) if is_zip else tar_members(stream, start, start + size, place)
        members = [member for member in listed if is_visible(member.name)]
        labels = {
            webdataset_key(each.name): _label(each, stream, place)
            for each in members
            if each.name.endswith(".cls") and not is_zip
        }
        images = [member for member in members if member.name.lower().endswith(IMAGE_SUFFIXES)]
        rows = [] if labels else _rows(file, stream, images, members)
    tars = [member for member in members if member.name.endswith(_ARCHIVES)]
    if deep := [each.name for each in tars if within or is_zip or each.name.endswith(".zip")]:
        raise UserError(
            f"{place}: {deep[0]} is nested too deeply: only tars directly inside a tar are read. Unpack it first."
        )
    if labels and len({webdataset_key(each.name) for each in images}) < len(images):
        raise UserError(f"{place} has samples of several images, so it is not clear which the label is of.")
    if not (number or within):
        _report_skipped_files(place, (each.name for each in members))
    own_labels = np.array(
        [labels.get(webdataset_key(each.name), NO_LABEL) if labels else NO_LABEL for each in images], np.int64
    )
    places = np.array([(number, *each[1:]) for each in images], np.int64).reshape(-1, len(Member._fields))
    inner = [_Part(number, file, f"{each.name[:-4]}/", within=each) for each in tars]
    tables = [[number, folder + each.name, *each[1:]] for each in members if may_be_a_table(each.name)]
    return Contents([folder + each.name for each in images], own_labels, places, rows, tables), inner


def _report_skipped_files(place: str, names: Iterable[str]) -> None:
    if others := [
        name
        for name in names
        if not name.lower().endswith((*IMAGE_SUFFIXES, *_ARCHIVES, ".cls", ".json", ".csv", ".jsonl"))
    ]:
        say(f"Passed over {len(others):,} files in {place} that are not named as images, such as {others[0]}.")


def _rows(file: Location, stream: IO[bytes], images: list[Member], members: list[Member]) -> list[Row]:
    others = {each.name: each for each in members if each.name.endswith((".cls", ".json"))}
    sides = files_beside([each.name for each in images], others)
    reader = RangeReader() if sides else None

    def read(member: Member) -> bytes:
        if reader and member.method != IN_A_TAR:
            return read_side_file(reader, file, member)
        stream.seek(member.offset)
        return stream.read(member.size)

    return rows_beside(len(images), sides, (read(others[name]) for name in sides.values()))


def read_side_file(reader: RangeReader, file: Location, member: Member) -> bytes:
    try:
        return read_member(reader, file, member)
    except ValueError as error:
        raise UserError(f"{file}: {member.name} is damaged ({error}). Copy it again.") from None


def _label(member: Member, stream: IO[bytes], place: str) -> int:
    stream.seek(member.offset)
    if not (text := stream.read(min(member.size, _LONGEST_LABEL_BYTES)).strip()).removeprefix(b"-").isdigit():
        raise UserError(f"{place}: {member.name} holds {text!r}, which is not a whole number.")
    return max(int(text), NO_LABEL)
