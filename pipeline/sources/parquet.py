"""Images in Parquet files as Hugging Face writes them: a column of `bytes` and `path`, and one of labels."""

import json
import threading
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, Self

import numpy as np
from PIL import Image

from infra.background import ahead
from infra.errors import UserError
from infra.storage.files import Location
from pipeline.sources.pixels import open_image
from pipeline.sources.source import NO_LABEL, Entry, PackedSource
from pipeline.text.readers import parquet_file

_IMAGE_COLUMNS = ("image", "img")
_LABEL_COLUMNS = ("label", "labels", "fine_label", "cls", "class", "class_id", "target")
_ONE_READER = threading.Lock()  # or each decoding thread would read the same row group


class ParquetSource(PackedSource):
    """A place is a row group, and a row in it."""

    @classmethod
    def of(cls, location: str, files: list[Location]) -> Self:
        entries, places, classes = zip(
            *ahead(lambda each: _list(*each), enumerate(files), threads=8, depth=16), strict=True
        )
        if any(names != classes[0] for names in classes):
            raise UserError(f"The Parquet files of {location} name different classes. Give those of one data set.")
        return cls(location, [entry for own in entries for entry in own], classes[0], files, np.concatenate(places))

    def in_reading_order(self, indices: list[int]) -> list[int]:
        return sorted(indices)

    def open(self, index: int) -> AbstractContextManager[Image.Image]:
        (number, group, row), entry = self.places[index].tolist(), self.entries[index]
        with _ONE_READER:
            images = _row_group(self.files[number], entry.modified_ns, group)
        return open_image(f"{self.files[number]}: {entry.name}", images[row].as_py() or b"")


def _list(number: int, file: Location) -> tuple[list[Entry], np.ndarray, list[str]]:
    """The images' own bytes are not read."""
    with parquet_file(file) as table:
        schema, image, status = table.schema_arrow, _image_column(table, file), file.stat()
        label = next((name for name in _LABEL_COLUMNS if name in schema.names), None)
        rows = table.read([f"{image}.path", *filter(None, [label])], use_threads=False).flatten()
        sizes = [table.metadata.row_group(group).num_rows for group in range(table.num_row_groups)]
    labels = rows[label].to_pylist() if label else [None] * len(rows)
    if not all(isinstance(each, int | None) for each in labels):
        raise UserError(f"`{label}` in {file} is of the type {rows[label].type}. Labels must be whole numbers.")
    entries = [
        Entry(
            (path or f"{number}-{row}").rpartition("/")[2],
            NO_LABEL if own is None else max(own, NO_LABEL),
            status.st_size,
            status.st_mtime_ns,
        )
        for row, (path, own) in enumerate(zip(rows[f"{image}.path"].to_pylist(), labels, strict=True))
    ]
    places = np.array([(number, group, row) for group, size in enumerate(sizes) for row in range(size)], np.int64)
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return entries, places.reshape(-1, 3), described.get("info", {}).get("features", {}).get(label, {}).get("names", [])


def _image_column(table: Any, file: Location) -> str:
    leaves = {table.schema.column(number).path for number in range(len(table.schema))}
    for name in _IMAGE_COLUMNS:
        if {f"{name}.bytes", f"{name}.path"} <= leaves:
            return name
    raise UserError(f"{file} has no `image` column of `bytes` and `path`, only {', '.join(table.schema_arrow.names)}.")


@lru_cache(maxsize=2)
def _row_group(file: Location, version: int, group: int) -> Any:
    with parquet_file(file) as table:
        return (
            table.read_row_group(group, [f"{_image_column(table, file)}.bytes"], use_threads=False).flatten().column(0)
        )
