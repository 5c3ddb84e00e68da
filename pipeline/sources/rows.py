"""Read images from Parquet or Arrow files, which Hugging Face writes with a struct column of `bytes` and `path`."""

import threading
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location, version_of
from pipeline.sources.fields import LABELS, Fields
from pipeline.sources.source import NO_LABEL, Entry, PackedSource
from pipeline.sources.tables import Table, open_table

_IMAGE_COLUMNS = ("image", "img")
_ONE_READER = threading.Lock()  # without it, every decoding thread would read the same row group


class RowSource(PackedSource):
    """Images in table rows. A row of `places` is the file's index, the row group and the row within that group."""

    @classmethod
    def of(cls, location: str, files: list[Location]) -> tuple[Self, Fields]:
        listed = list(prefetch(lambda each: _list(*each), enumerate(files), threads=8, depth=16))
        if any(each.class_names != listed[0].class_names for each in listed):
            raise UserError(f"The files of {location} name different classes. Give those of one data set.")
        entries = [entry for each in listed for entry in each.entries]
        source = cls(location, entries, [], files, np.concatenate([each.places for each in listed]))
        columns = {name: partial(_column, files, name) for each in listed for name in each.columns}
        return source, Fields(location, columns, listed[0].class_names)

    def in_reading_order(self, indices: list[int]) -> list[int]:
        return sorted(indices)

    def title(self, index: int) -> str:
        return f"{self.files[self.places[index, 0]]}: {self.entries[index].name}"

    def read(self, index: int) -> bytes:
        (number, group, row), entry = self.places[index].tolist(), self.entries[index]
        with _ONE_READER:
            images = _row_group(self.files[number], entry.version, group)
        if len(images) == images.null_count:
            raise UserError(
                f"{self.files[number]} holds only the paths of its images. Give the folder that they are in."
            )
        return images[row].as_py() or b""


class _Listed(NamedTuple):
    entries: list[Entry]
    places: np.ndarray
    columns: list[str]
    class_names: dict[str, list[str]]


def _list(number: int, file: Location) -> _Listed:
    """List one file's images without reading their bytes."""
    with open_table(file) as table:
        image, status = _image_column(table, file), file.stat()
        size, version, paths = status.st_size, version_of(status), enumerate(table.values(f"{image}.path"))
        entries = [
            Entry((path or f"{number}-{row}").rpartition("/")[2], NO_LABEL, size, version) for row, path in paths
        ]
        places = [(number, group, row) for group, (rows, _) in enumerate(table.groups) for row in range(rows)]
        # Skip bulky columns, such as embeddings or masks, which would take gigabytes as Python objects.
        columns = [each.name for each in table.schema if not _is_bulky(each.type) or each.name.lower() in LABELS]
        return _Listed(entries, np.array(places, np.int64).reshape(-1, 3), columns, table.class_names)


def _column(files: list[Location], name: str) -> Iterator[Any]:
    def read(file: Location) -> list[Any]:
        with open_table(file) as table:
            return list(table.values(name)) if name in table.schema.names else [None] * sum(n for n, _ in table.groups)

    return (value for values in prefetch(read, files, threads=8, depth=16) for value in values)


def _is_bulky(kind: Any) -> bool:
    from pyarrow import types

    return (
        types.is_nested(kind) or types.is_binary(kind) or types.is_large_binary(kind) or hasattr(kind, "storage_type")
    )


def _image_columns(table: Table) -> list[str]:
    from pyarrow.types import is_struct

    structs = (field for field in table.schema if is_struct(field.type))
    return [field.name for field in structs if {"bytes", "path"} <= {part.name for part in field.type}]


def _image_column(table: Table, file: Location) -> str:
    pictures = _image_columns(table)
    if len(found := [name for name in _IMAGE_COLUMNS if name in pictures][:1] or pictures) == 1:
        return found[0]
    raise UserError(f"{file} has no `image` column of `bytes` and `path`, only {', '.join(table.schema.names)}.")


@lru_cache(maxsize=2)
def _row_group(file: Location, version: int, group: int) -> Any:
    import pyarrow

    with open_table(file) as table:
        return pyarrow.chunked_array(table.batches(f"{_image_column(table, file)}.bytes", range(group, group + 1)))
