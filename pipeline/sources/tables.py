"""Read Parquet and Arrow files, as Hugging Face `datasets` writes them. Both store columns in groups of rows."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from infra.errors import UserError
from infra.storage.files import Location
from pipeline.identity.content import stamp_of

TABLES = (".parquet", ".arrow")
_ARROW_FILE, _ARROW_STREAM = b"ARRO", b"\xff" * 4
_END_OF_STREAM = _ARROW_STREAM + bytes(4)
_ROWS_AT_ONCE = 256


class Table(ABC):
    schema: Any
    groups: list[tuple[int, int]]
    """The row count and uncompressed size in bytes of each row group."""

    @abstractmethod
    def batches(self, column: str, groups: range) -> Iterator[Any]:
        """Yield one column in batches. It may be a field of a struct column, such as `image.path`."""

    def values(self, column: str, groups: range | None = None) -> Iterator[Any]:
        batches = self.batches(column, range(len(self.groups)) if groups is None else groups)
        return (value for batch in batches for value in batch.to_pylist())

    @property
    def class_names(self) -> dict[str, list[str]]:
        """The class names of each column that `datasets` declares as a ClassLabel."""
        described = json.loads((self.schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        return {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}


class _Parquet(Table):
    def __init__(self, file: Any) -> None:
        self._file, self.schema = file, file.schema_arrow
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        self.groups = [(group.num_rows, group.total_byte_size) for group in groups]

    def batches(self, column: str, groups: range) -> Iterator[Any]:
        for batch in self._file.iter_batches(_ROWS_AT_ONCE, groups, [column], use_threads=False):
            yield _column(batch, column)


class _Arrow(Table):
    def __init__(self, schema: Any, batches: list[Any]) -> None:
        self.schema, self._batches = schema, batches
        self.groups = [(batch.num_rows, batch.nbytes) for batch in batches]

    def batches(self, column: str, groups: range) -> Iterator[Any]:
        for batch in map(self._batches.__getitem__, groups):
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                yield _column(batch.slice(start, _ROWS_AT_ONCE), column)


def _column(batch: Any, column: str) -> Any:
    if column in batch.schema.names:
        return batch.column(column)
    outer, _, inner = column.rpartition(".")
    return batch.column(outer).field(inner)


def is_scratch(name: str) -> bool:
    """Return whether this is a cache file, which `datasets` writes beside the data for each `map` and `shuffle`."""
    return name.endswith(".arrow") and name.rpartition("/")[2].startswith("cache-")


@contextmanager
def open_table(file: Location) -> Iterator[Table]:
    """Open a table, detecting its format from the content, because files in the Hub's cache have no extension."""
    import pyarrow.parquet

    with file.open("rb") as stream:
        is_arrow = stream.read(4) in (_ARROW_FILE, _ARROW_STREAM) or file.suffix == ".arrow"
        try:
            if is_arrow:
                yield _read_arrow(file, stamp_of(file))
            else:
                yield _Parquet(pyarrow.parquet.ParquetFile(stream, pre_buffer=False, buffer_size=2**20))
        except (pyarrow.ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):  # the storage failed, so the file may be intact
                raise
            kind = "Arrow" if is_arrow else "Parquet"
            raise UserError(f"{file} is not a whole {kind} file ({error}). Copy it again.") from None


@lru_cache(maxsize=2)
def _read_arrow(file: Location, stamp: str) -> Table:
    """Read an Arrow file or stream. A stream has no index, so a local one is memory-mapped to read only its headers."""
    import pyarrow

    content = (
        pyarrow.memory_map(str(file)).read_buffer() if isinstance(file, Path) else pyarrow.py_buffer(file.read_bytes())
    )
    if content[:4] == _ARROW_FILE:
        whole = pyarrow.ipc.open_file(content)
        return _Arrow(whole.schema, list(map(whole.get_batch, range(whole.num_record_batches))))
    if content[-len(_END_OF_STREAM) :] != _END_OF_STREAM:  # a stream truncated between batches would look valid
        raise pyarrow.ArrowInvalid("it lacks the mark of its end")
    stream = pyarrow.ipc.open_stream(content)
    return _Arrow(stream.schema, list(stream))
