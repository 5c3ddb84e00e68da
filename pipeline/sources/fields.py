"""Per-image metadata from table columns or sidecar files, and the choice of the column that holds the labels."""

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
    """Each function yields one value per image, with None where it is missing."""
    class_names: Mapping[str, list[str]] = {}
    """The class names of each column that is declared to hold classes."""
    from_sidecars: bool = False
    """Whether the metadata comes from a sidecar file next to each image."""
    problem: str = ""
    """Why a table could not be read. This is raised only if the labels are needed from that table."""

    @classmethod
    def of_rows(cls, place: str, rows: Sequence[Row], *, from_sidecars: bool = False) -> Self:
        names = dict.fromkeys(name for row in rows for name in row)
        return cls(place, {name: partial(_pick, rows, name) for name in names}, from_sidecars=from_sidecars)

    def subset(self, rows: list[int]) -> Self:
        return self._replace(columns={name: partial(_some, column, rows) for name, column in self.columns.items()})

    def splits(self) -> Iterable[Any]:
        return next((column() for name, column in self.columns.items() if name.lower() == "split"), ())

    def label_column(self, asked: str | None) -> str | None:
        """Return the requested column, or else one with a usual label name, or else the only declared class column."""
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
        """Return a column as integers if all its values are whole numbers in any notation, and otherwise as names."""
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
    """Keep only the fields that could be a label or a split, since millions of rows may be in memory."""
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
    """Parse a whole number. pandas writes 3 as 3.0 in a column with missing values."""
    text = str(value).strip().removesuffix(".0")
    return int(value) if not isinstance(value, str) else int(text) if text.removeprefix("-").isdecimal() else None


def _are_classes(values: Iterable[Any]) -> bool:
    listed = list(values)
    return all(map(_is_plain, listed)) and 2 <= len(set(listed) - {None, ""}) <= len(listed) / 2
