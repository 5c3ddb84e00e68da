"""The files in which the usual tools record labels: one table for all images, or a small file beside each."""

import csv
import io
import json
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

from infra.errors import UserError
from pipeline.sources import imagenet

Row = dict[str, Any]
ReadAll = Callable[[list[str]], Iterator[bytes]]

PROBLEM = ""
"""In a row, the key of why its table could not be read."""
_STYLEGANS = "dataset.json"
_HUGGING_FACES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_LONGEST_VALUE = 200


def webdataset_key(name: str) -> str:
    """Up to the first dot of the last part."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def rows_of(images: Sequence[str], others: Collection[str], read: ReadAll, place: object) -> list[Row]:
    """A row for each image, or none at all. The names are paths within one folder or archive."""
    rows: dict[int, Row] = {}
    tables = [name for name in others if _is_table(name, images)]
    finder = _Finder(images) if tables else None
    for name, content in zip(tables, read(tables), strict=True):
        assert finder
        try:
            rows |= finder.match(name, _parse(name, content), place)
        except (ValueError, TypeError, RecursionError, csv.Error) as error:
            if is_standard(name):
                cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
                raise UserError(
                    f"{place}: {name} cannot be read ({cause}). Mend it, or give --class-folders or --unlabelled."
                ) from None
    if not rows:
        rows = _beside_each(images, set(others), read)
    return [rows.get(index, {}) for index in range(len(images))] if rows else []


def is_standard(name: str) -> bool:
    return posixpath.basename(name).lower() in (_STYLEGANS, *_HUGGING_FACES)


def _is_table(name: str, images: Sequence[str]) -> bool:
    """A CSV of any name counts for a flat folder of images, as on Kaggle. ImageNet's has a reader of its own."""
    if is_standard(name) or not (name.lower().endswith((".csv", ".tsv")) and images):
        return is_standard(name)
    first, last = (posixpath.split(each) for each in (images[0], images[-1]))
    return first[0] == last[0] and not imagenet.is_named_so(first[1])


def _parse(name: str, content: bytes) -> list[Row]:
    kind = name.rpartition(".")[2].lower()
    if kind == "parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
    text = content.decode("utf-8-sig")
    if kind == "jsonl":
        return [dict(json.loads(line)) for line in text.split("\n") if line.strip()]
    if kind == "json":
        if not isinstance(stored := json.loads(text), dict) or "labels" not in stored:
            return []  # another program's file of that name
        if stored["labels"] is None:
            return [{"file_name": None}]
        return [{"file_name": file, "label": label} for file, label in stored["labels"]]
    delimiter = max(",;\t", key=text.partition("\n")[0].count)  # Excel's depends on the country
    reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [{key.strip(): value for key, value in row.items() if key} for row in reader]


class _Finder:
    """An image by its path from the table, or by a file name that no other has, with or without its extension."""

    def __init__(self, images: Sequence[str]) -> None:
        self._count, self._paths = len(images), {name: index for index, name in enumerate(images)}
        names = [(alias, index) for index, name in enumerate(images) for alias in _aliases(name)]
        uses = Counter(alias for alias, _ in names)
        self._names = {alias: index for alias, index in names if uses[alias] == 1}

    def match(self, table: str, rows: list[Row], place: object) -> dict[int, Row]:
        if rows == [{"file_name": None}]:  # StyleGAN's way to say that there are no classes
            return {index: {"label": None} for index in range(self._count)}
        keys = sorted(rows[0] if rows else (), key=lambda key: key != "file_name")
        for key in keys:
            found = [(self._find(table, row.get(key)), row) for row in rows]
            matched = {index: _without(row, key) for index, row in found if index is not None}
            if matched and (key == "file_name" or 2 * len(matched) > self._count):
                if clash := [row for index, row in found if index is not None and matched[index] != _without(row, key)]:
                    raise ValueError(f"it has different rows for {clash[0][key]}")
                return matched
        return {}

    def _find(self, table: str, value: Any) -> int | None:
        name = str(value).strip().replace("\\", "/")
        return self._paths.get(
            posixpath.normpath(posixpath.join(posixpath.dirname(table), name)), self._names.get(name)
        )


def _aliases(name: str) -> set[str]:
    return {base := posixpath.basename(name), posixpath.splitext(base)[0]}


def _without(row: Row, key: str) -> Row:
    """Captions are cut, as millions of rows may be held."""
    return {name: x[:_LONGEST_VALUE] if isinstance(x, str) else x for name, x in row.items() if name != key}


def _beside_each(images: Sequence[str], others: set[str], read: ReadAll) -> dict[int, Row]:
    """webdataset's `.cls` or `.json`."""
    sides = {}
    for index, image in enumerate(images if others else ()):
        stems = (posixpath.splitext(image)[0], webdataset_key(image))
        if found := [stem + suffix for suffix in (".cls", ".json") for stem in stems if stem + suffix in others]:
            sides[index] = found[0]
    rows: dict[int, Row] = {}
    for (index, name), content in zip(sides.items(), read(list(sides.values())), strict=True):
        with suppress(ValueError, TypeError, RecursionError):  # its image then has no label, which is refused by name
            rows[index] = (
                {"cls": content.decode()} if name.endswith(".cls") else _without(dict(json.loads(content)), "")
            )
    return rows
