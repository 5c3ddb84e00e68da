"""What is recorded of each image, in a table's columns or in files beside it, and which of that is its label."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from infra.errors import UserError

LABELS = ("label", "labels", "fine_label", "cls", "class", "class_id", "target")
_NEVER_LABELS = {
    *("width", "height", "original_width", "original_height", "size", "format", "exif", "status", "error_message"),
    *("caption", "text", "prompt", "url", "key", "id", "split", "license", "version", "sha256", "md5", "hash", "uid"),
}
_LONGEST_VALUE = 200

Row = dict[str, Any]


class Fields(NamedTuple):
    place: str
    columns: Mapping[str, Callable[[], Iterable[Any]]]
    """Each gives a value for every image, or None."""
    class_names: Mapping[str, list[str]] = {}
    """For the columns that are declared to hold classes."""
    lie_beside: bool = False
    """They are from a file beside each image."""
    problem: str = ""
    """Why a table could not be read. It matters only if the labels are wanted from there."""

    @classmethod
    def of_rows(cls, place: str, rows: Sequence[Row], *, lie_beside: bool = False) -> Self:
        names = dict.fromkeys(name for row in rows for name in row)
        return cls(place, {name: partial(_pick, rows, name) for name in names}, lie_beside=lie_beside)

    def subset(self, rows: list[int]) -> Self:
        return self._replace(columns={name: partial(_some, column, rows) for name, column in self.columns.items()})

    def splits(self) -> Iterable[Any]:
        return next((column() for name, column in self.columns.items() if name.lower() == "split"), ())

    def label_column(self, asked: str | None) -> str | None:
        """The one that is asked for, or is called a label, or is the only one that is declared to be."""
        if asked and asked not in self.columns:
            listed = ", ".join(list(self.columns)[:20]) or "the images"
            raise UserError(f"{self.place} has no `{asked}` to take labels from, only {listed}.")
        by_word = {name.lower(): name for name in self.columns}
        declared = list(self.class_names) if len(self.class_names) == 1 else []
        return next(filter(None, [asked, *map(by_word.get, LABELS), *declared]), None)

    def possible_labels(self) -> list[str]:
        return list(self.class_names) or [
            name
            for name, values in self.columns.items()
            if name.lower() not in _NEVER_LABELS and _are_classes(values())
        ]

    def labels(self, column: str) -> list[int | str | None]:
        """Whole numbers, however they were written, or else names."""
        values = list(self.columns[column]())
        if odd := [value for value in values if not _is_plain(value)]:
            raise UserError(
                f"`{column}` in {self.place} holds {str(odd[0])[:60]}, but labels must be whole numbers or names. "
                "Name another with --label-column, or give --unlabelled."
            )
        numbers = {value: _as_number(value) for value in set(values) - {None, ""}}
        if None in numbers.values():
            return [None if value in (None, "") else str(value).strip() for value in values]
        return list(map(numbers.get, values))


def worth_keeping(row: Row) -> Row:
    """Only what could be a label or a split, as millions of rows may be held."""
    kept = {
        name: value
        for name, value in row.items()
        if name.lower() in (*LABELS, "split") or (_is_plain(value) and name.lower() not in _NEVER_LABELS)
    }
    return {name: x[:_LONGEST_VALUE] if isinstance(x, str) else x for name, x in kept.items()}


def _some(column: Callable[[], Iterable[Any]], rows: list[int]) -> Iterable[Any]:
    return map(list(column()).__getitem__, rows)


def _pick(rows: Sequence[Row], name: str) -> Iterable[Any]:
    return (row.get(name) for row in rows)


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | str | None) or (isinstance(value, float) and value.is_integer())


def _as_number(value: Any) -> int | None:
    """pandas writes 3.0 for 3 in a column that has gaps."""
    text = str(value).strip().removesuffix(".0")
    return int(value) if not isinstance(value, str) else int(text) if text.removeprefix("-").isdecimal() else None


def _are_classes(values: Iterable[Any]) -> bool:
    listed = list(values)
    return all(map(_is_plain, listed)) and 2 <= len(set(listed) - {None, ""}) <= len(listed) / 2
