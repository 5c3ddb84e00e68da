"""Read labels and splits from the files that common tools write: a table of images, or a sidecar file per image."""

import csv
import io
import json
import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

from infra.errors import UserError
from pipeline.settings.splits import Split, split_of
from pipeline.sources import imagenet
from pipeline.sources.fields import LABELS, Row, worth_keeping

_STANDARD = ("dataset.json", "metadata.csv", "metadata.jsonl", "metadata.parquet")
"""The metadata file names of StyleGAN and Hugging Face."""
_NO_CLASSES = [{"file_name": None}]
_NEVER_KEYS = (*LABELS, "", "index", "unnamed: 0")


def is_standard(name: str) -> bool:
    return posixpath.basename(name).lower() in _STANDARD


def may_be_a_table(name: str) -> bool:
    return is_standard(name) or (name.lower().endswith((".csv", ".tsv")) and "submission" not in name.lower())


def webdataset_key(name: str) -> str:
    """Return the path up to the first dot in the file name, which is how webdataset groups files."""
    folder, slash, last = name.rpartition("/")
    return folder + slash + last.partition(".")[0]


def files_beside(images: Sequence[str], others: Collection[str]) -> dict[int, str]:
    """Map the index of each image to its `.cls` or `.json` sidecar file, if it has one."""
    sides = {}
    for index, image in enumerate(images if others else ()):
        stems = (posixpath.splitext(image)[0], webdataset_key(image))
        if found := [stem + suffix for suffix in (".cls", ".json") for stem in stems if stem + suffix in others]:
            sides[index] = found[0]
    return sides


def rows_beside(count: int, sides: dict[int, str], contents: Iterator[bytes]) -> list[Row]:
    """Parse the sidecar files into one row per image. Return an empty list if none has any metadata."""
    rows: dict[int, Row] = {}
    for (index, name), content in zip(sides.items(), contents, strict=True):
        with suppress(ValueError, TypeError, RecursionError):  # the image then has no label, and a later error names it
            rows[index] = (
                {"cls": content.decode()} if name.endswith(".cls") else worth_keeping(dict(json.loads(content)))
            )
    return [rows.get(index, {}) for index in range(count)] if any(rows.values()) else []


def rows_in_tables(
    images: Sequence[str], tables: Mapping[str, Callable[[], bytes]], split: Split | None, place: object
) -> tuple[list[Row], list[str]]:
    """Return one row per image (or no rows), and the tables used. `split` is the images' split, if it is known."""
    finder, used = _Finder(images), []
    rows: dict[int, Row] = {}
    first, last = (posixpath.split(each) for each in (images[0], images[-1]))
    # Non-standard CSVs are used only for one flat folder, as on Kaggle. ImageNet's CSV has its own reader.
    takes_any = first[0] == last[0] and not imagenet.has_imagenet_name(first[1])
    for name in sorted(tables):
        named = split_of(posixpath.basename(name))
        if not (is_standard(name) or takes_any) or (split and named and named != split):
            continue
        try:
            matched = _match(name, tables[name](), finder)
            for index, row in matched.items():
                _add(rows.setdefault(index, {}), ({"split": named} if named else {}) | row, images[index])
        except (ValueError, TypeError, RecursionError, csv.Error) as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
            raise UserError(
                f"{place}: {name} cannot be read ({cause}). Mend it, or give --class-folders or --unlabelled."
            ) from None
        used += [name] * bool(matched)
    return [rows.get(index, {}) for index in range(len(images))] if rows else [], used


def _match(name: str, content: bytes, finder: "_Finder") -> dict[int, Row]:
    """Match a table's rows to images. A CSV that names no image is ignored, unless its file name says it has labels."""
    is_meant = is_standard(name) or "label" in posixpath.basename(name).lower()
    try:
        rows = _parse(name, content, "strict")
    except (UnicodeError, csv.Error):
        with suppress(csv.Error):
            is_meant = is_meant or bool(finder.match(name, _parse(name, content, "replace")))
        if is_meant:
            raise
        return {}
    if not (matched := finder.match(name, rows)) and rows and is_meant and not is_standard(name):
        raise ValueError("no column of it names these images")
    return matched


def _add(row: Row, more: Row, image: str) -> None:
    if clash := [key for key in more if row.get(key, more[key]) != more[key]]:
        raise ValueError(f"there are different values of `{clash[0]}` for {image}")
    row |= more


def _parse(name: str, content: bytes, errors: str) -> list[Row]:
    kind = name.rpartition(".")[2].lower()
    if kind == "parquet":
        import pyarrow.parquet

        return pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
    text = content.decode("utf-8-sig", errors)
    if kind == "jsonl":
        return [dict(json.loads(line)) for line in text.split("\n") if line.strip()]
    if kind == "json":
        if not isinstance(stored := json.loads(text), dict) or "labels" not in stored:
            return []  # this dataset.json belongs to another program
        if stored["labels"] is None:
            return _NO_CLASSES
        return [{"file_name": file, "label": label} for file, label in stored["labels"]]
    delimiter = max(",;\t", key=text.partition("\n")[0].count)  # Excel's delimiter depends on the locale
    reader = csv.DictReader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [{key.strip(): value for key, value in row.items() if key} for row in reader]


class _Finder:
    """Finds an image by its path relative to the table, or by a unique file name with or without the extension."""

    def __init__(self, images: Sequence[str]) -> None:
        self._images = images

    def match(self, table: str, rows: list[Row]) -> dict[int, Row]:
        if rows is _NO_CLASSES:
            return {index: {"label": None} for index in range(len(self._images))}
        columns = [name for name in (rows[0] if rows else ()) if name.lower() not in _NEVER_KEYS]
        for find in (self._by_file, self._by_stem):  # file names first: a row number may equal a stem by chance
            found = {name: [find(table, str(row.get(name)).strip()) for row in rows] for name in columns}
            least = 1 if find == self._by_file else min(len(rows), len(self._images)) / 2
            keys = [name for name in columns if len(set(found[name]) - {None}) >= least]
            keys = ["file_name"] if "file_name" in keys else keys
            if rivals := [name for name in keys if found[name] != found[keys[0]]]:
                raise ValueError(f"both `{keys[0]}` and `{rivals[0]}` name images")
            if keys and find(table, keys[0]) is not None:
                raise ValueError("its first line must name its columns")
            if keys:
                matched: dict[int, Row] = {}
                for index, row in zip(found[keys[0]], rows, strict=True):
                    if index is not None:
                        own = worth_keeping({name: value for name, value in row.items() if name not in keys})
                        _add(matched.setdefault(index, {}), own, self._images[index])
                return matched
        return {}

    def _by_file(self, table: str, value: str) -> int | None:
        value = value.replace("\\", "/")
        if (index := self._paths.get(posixpath.normpath(posixpath.join(posixpath.dirname(table), value)))) is not None:
            return index
        if (index := self._names.get(posixpath.basename(value))) is None:
            return None
        # `test/1.png` must not match `train/1.png`. Any other folder may just be the images' former location.
        theirs, ours = (split_of(posixpath.basename(posixpath.dirname(each))) for each in (value, self._images[index]))
        return None if theirs and ours and theirs != ours else index

    def _by_stem(self, table: str, value: str) -> int | None:
        return self._stems.get(value)

    @cached_property
    def _paths(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._images)}

    @cached_property
    def _names(self) -> dict[str, int]:
        return _unique(list(map(posixpath.basename, self._images)))

    @cached_property
    def _stems(self) -> dict[str, int]:
        return _unique([posixpath.splitext(posixpath.basename(name))[0] for name in self._images])


def _unique(names: list[str]) -> dict[str, int]:
    uses = Counter(names)
    return {name: index for index, name in enumerate(names) if uses[name] == 1}
