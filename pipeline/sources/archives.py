"""Images in tars and zips: class folders, ImageNet's tar of tars, and webdataset shards."""

import posixpath
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Self

import numpy as np
from PIL import Image

from infra.background import ahead
from infra.errors import UserError
from infra.storage.files import Location
from infra.storage.ranges import RangeReader
from infra.telemetry.terminal import say
from pipeline.settings.images import Split
from pipeline.sources import imagenet, splits
from pipeline.sources.listing import IMAGE_SUFFIXES, is_visible
from pipeline.sources.members import Member, read_member, tar_members, zip_members
from pipeline.sources.pixels import LARGEST_FILE_BYTES, Unreadable, open_image
from pipeline.sources.source import NO_LABEL, Entry, PackedSource

_LONGEST_LABEL_BYTES = 20
Found = tuple[str, int, int, Member]
"""An image's path, its label, the number of its archive, and where it lies in that."""


class ArchiveSource(PackedSource):
    """A place is a `Member` without its name."""

    @classmethod
    def of(cls, location: str, files: dict[str, Location], split: Split) -> Self:
        listings = ahead(lambda each: _images_in(each[0], *each[1]), enumerate(files.items()), threads=4, depth=8)
        found = [image for listing in listings for image in listing]
        if all(label == NO_LABEL for _, label, _, _ in found):
            # As the same files would be listed once unpacked, so that they give the same shards.
            found = sorted(_unwrapped(found, split, location), key=lambda image: image[0].replace("/", "\0"))
        entries = [Entry(name, label, member.size) for name, label, _, member in found]
        places = np.array([(number, *member[1:]) for _, _, number, member in found], np.int64)
        return cls(location, entries, [], list(files.values()), places)

    @cached_property
    def _reader(self) -> RangeReader:
        return RangeReader()

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def open(self, index: int) -> AbstractContextManager[Image.Image]:
        number, *place = self.places[index].tolist()
        file, member = self.files[number], Member(self.entries[index].name, *place)
        try:
            if max(member.size, member.stored_size) > LARGEST_FILE_BYTES:
                raise ValueError(f"it is over {LARGEST_FILE_BYTES // 2**20} MiB")
            return open_image(f"{file}: {member.name}", read_member(self._reader, file, member))
        except ValueError as error:
            raise Unreadable(f"{file}: {member.name} ({error})") from None


def _images_in(number: int, name: str, file: Location) -> list[Found]:
    """An archive that is named by a wnid, or lies inside another, stands for a folder."""
    stem, is_zip = PurePosixPath(name).stem, name.lower().endswith(".zip")
    folder = f"{stem}/" if stem in imagenet.labels() else ""
    with file.open("rb", buffering=0) if isinstance(file, Path) else file.open("rb") as stream:
        members = zip_members(stream, file) if is_zip else tar_members(stream, 0, file.stat().st_size, file)
        images, labels, others = [], {}, []
        for member in (inner for outer in members for inner in _opened(outer, stream, file, is_zip)):
            if not is_visible(member.name):
                continue
            if member.name.lower().endswith(IMAGE_SUFFIXES):
                images.append(member)
            elif member.name.endswith(".cls") and not is_zip:
                labels[_key(member.name)] = _label(member, stream, file)
            elif not member.name.endswith(".json"):
                others.append(member.name)
    if others and not number:
        say(f"Passed over {len(others):,} files in {file} that are not named as images, such as {others[0]}.")
    return [
        (folder + each.name, labels.get(_key(each.name), NO_LABEL) if labels else NO_LABEL, number, each)
        for each in images
    ]


def _opened(member: Member, stream: IO[bytes], file: Location, is_zip: bool) -> list[Member]:
    if not member.name.endswith((".tar", ".zip")) or not is_visible(member.name):
        return [member]
    place, is_tar_in_tar = f"{file}: {member.name}", not is_zip and member.name.endswith(".tar")
    inner = list(tar_members(stream, member.offset, member.offset + member.size, place)) if is_tar_in_tar else [member]
    if any(each.name.endswith((".tar", ".zip")) for each in inner):
        raise UserError(
            f"{place} is nested too deeply: only tars directly inside a tar are read. Unpack {file.name} first."
        )
    return [Member(f"{member.name[:-4]}/{each.name}", *each[1:]) for each in inner]


def _key(name: str) -> str:
    """webdataset's: up to the first dot of the last part."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def _label(member: Member, stream: IO[bytes], file: Location) -> int:
    stream.seek(member.offset)
    if not (text := stream.read(min(member.size, _LONGEST_LABEL_BYTES)).strip()).removeprefix(b"-").isdigit():
        raise UserError(f"{file}: {member.name} holds {text!r}, which is not a whole number.")
    return max(int(text), NO_LABEL)


def _unwrapped(found: list[Found], split: Split, place: str) -> list[Found]:
    """Without the folders that wrap everything, and of one split."""
    found = [image for image in found if f"{splits.KAGGLE}/" in image[0]] or found
    while found:
        ends = (pick(image[0] for image in found).rpartition("/")[0] for pick in (min, max))
        wrapper = posixpath.commonpath(list(ends))
        parts = wrapper.split("/")
        if parts[-1] in imagenet.labels():  # one class of ImageNet is still that class
            wrapper = "/".join(parts[:-1])
        if wrapper:
            found = [(name[len(wrapper) + 1 :], *rest) for name, *rest in found]  # type: ignore[misc]
        chosen = splits.among_folders({image[0].partition("/")[0] for image in found}, split, place)
        if not chosen:
            break
        found = [image for image in found if image[0].startswith(f"{chosen}/")]
    return found
