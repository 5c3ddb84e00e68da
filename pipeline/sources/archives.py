"""Read images from tars and zips: class folders, ImageNet's tar of tars, and webdataset shards."""

import posixpath
from collections.abc import Callable
from functools import cached_property, partial
from itertools import pairwise
from typing import Self

import numpy as np

from infra.errors import UserError
from infra.storage.files import Location, version_of
from infra.storage.ranges import RangeReader
from pipeline.sources import imagenet
from pipeline.sources.contents import Contents, contents_of, read_side_file
from pipeline.sources.fields import Fields, Row
from pipeline.sources.members import Member, read_member
from pipeline.sources.pixels import Unreadable
from pipeline.sources.side_files import rows_in_tables
from pipeline.sources.source import NO_LABEL, Entry, PackedSource
from pipeline.sources.splits import KAGGLE, Chooser

LARGEST_IMAGE_BYTES = 2**29


class ArchiveSource(PackedSource):
    """Images in archives. A row of `places` is the archive's index, then the `Member` fields after the name."""

    @classmethod
    def of(cls, location: str, files: dict[str, Location], chooser: Chooser) -> tuple[Self, Callable[[], Fields]]:
        contents = contents_of(files)
        names, rows = _unwrapped(contents, chooser, location)
        if (contents.labels == NO_LABEL).all():
            # Sort as the unpacked files would be listed, so that both forms give the same shards.
            order = sorted(range(len(names)), key=lambda index: names[index].replace("/", "\0"))
            names, rows = [names[index] for index in order], rows[order]
            # Names without a folder may repeat, because unlabelled shards often number their images from 0.
            for name, following in pairwise(names):
                if name == following and "/" in name:
                    raise UserError(f"{location} holds {name} twice. Give only one copy.")
        places = contents.places[rows]
        versions = np.array([version_of(file.stat()) for file in files.values()])[places[:, 0]].tolist()
        entries = list(map(Entry, names, contents.labels[rows].tolist(), places[:, 1].tolist(), versions))
        return cls(location, entries, [], list(files.values()), places), partial(
            _fields, location, list(files.values()), contents, rows, chooser
        )

    @cached_property
    def _reader(self) -> RangeReader:
        return RangeReader()

    def __getstate__(self) -> dict:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    def title(self, index: int) -> str:
        return f"{self.files[self.places[index, 0]]}: {self.entries[index].name}"

    def read(self, index: int) -> bytes:
        number, *place = self.places[index].tolist()
        file, member = self.files[number], Member(self.entries[index].name, *place)
        try:
            if max(member.size, member.stored_size) > LARGEST_IMAGE_BYTES:
                raise ValueError(f"it is over {LARGEST_IMAGE_BYTES // 2**20} MiB")
            return read_member(self._reader, file, member)
        except ValueError as error:
            raise Unreadable(f"{self.title(index)} ({error})") from None


def _fields(location: str, files: list[Location], contents: Contents, rows: np.ndarray, chooser: Chooser) -> Fields:
    """Collect the images' metadata. A label table applies only to the images in its own archive."""
    found: dict[int, Row] = {}
    used, reader = [], RangeReader()
    for number in sorted({table[0] for table in contents.tables}):
        members = (Member(*member) for archive, *member in contents.tables if archive == number)
        tables = {each.name: partial(read_side_file, reader, files[number], each) for each in members}
        if own := rows[contents.places[rows, 0] == number].tolist():
            matched, names = rows_in_tables([contents.names[row] for row in own], tables, chooser.found, files[number])
            found |= dict(zip(own, matched, strict=False))
            used += names
    if found:
        return Fields.of_rows(f"{location}: {', '.join(used[:3])}", [found.get(row, {}) for row in rows.tolist()])
    return Fields.of_rows(location, [contents.rows[row] for row in rows] if contents.rows else [], from_sidecars=True)


def _unwrapped(contents: Contents, chooser: Chooser, place: str) -> tuple[list[str], np.ndarray]:
    """Return the names of one split's images, without their common parent folders, and their rows in `contents`."""
    names = contents.names
    rows = [row for row, name in enumerate(names) if KAGGLE in name] or list(range(len(names)))
    names = [names[row] for row in rows]
    while names:
        parts = posixpath.commonpath([pick(names).rpartition("/")[0] for pick in (min, max)]).split("/")
        parts = parts[: -1 if parts[-1] in imagenet.labels() else None]  # keep the folder of a lone ImageNet class
        if parts and chooser.are_splits(parts[-1:], place):
            chooser.among(parts[-1:], place)
        if wrapper := "/".join(parts):
            names = [name[len(wrapper) + 1 :] for name in names]
        folders = {name.partition("/")[0] for name in names if "/" in name}
        if not chooser.are_splits(folders, place, beside=[name for name in names if "/" not in name]):
            break
        chosen = tuple(f"{folder}/" for folder in chooser.among(sorted(folders), place)[:1])
        rows = [row for row, name in zip(rows, names, strict=True) if name.startswith(chosen)]
        names = [name for name in names if name.startswith(chosen)]
    return names, np.array(rows, np.int64)
