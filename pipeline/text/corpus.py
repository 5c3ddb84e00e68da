"""A listed set of text files, cut into parts that can be read independently."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from infra.background import ahead
from infra.errors import UserError
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.manifests import fingerprint
from pipeline.settings.splits import splits_in
from pipeline.settings.text import EMBEDDED_PROSE, TokenizeSettings
from pipeline.sources.completeness import check_counts, check_no_gaps
from pipeline.sources.listing import list_files
from pipeline.sources.source import DATA
from pipeline.text import readers
from pipeline.text.readers import COMPRESSIONS, Format

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tar", ".tgz"), "archive"),
    ".parquet": "parquet",
}
_PARTS_IN_A_SHARD = 16  # the part in which validation begins is read twice
_ABOUT_THE_DATA = ("readme", "license", "licence", "notice")


class Part(NamedTuple):
    file: Location
    format: Format
    size: int
    """In bytes as stored, or for Parquet as unpacked."""
    start: int = 0
    stop: int | None = None


@dataclass(frozen=True)
class Corpus:
    location: str
    identity: str
    parts: list[Part]
    column: str

    @classmethod
    def open(cls, location: Location, settings: TokenizeSettings) -> Self:
        root = DATA / "prose.jsonl.xz" if location == EMBEDDED_PROSE else location.resolve()
        if is_one_file := root.is_file():
            root, sizes = root.parent, {root.name: root.stat().st_size}
        elif root.is_dir():
            sizes = {entry.name: entry.size for entry in list_files(root)}
        else:
            raise UserError(f"{location.absolute()} does not exist. Give a file or a folder of documents.")
        formats = {name: kind for name in sizes if (kind := _format_of(name, is_one_file))}
        if not formats:
            raise UserError(f"{location} holds no .txt, .jsonl, .parquet or .tar file, plain or compressed.")
        _check_one_split(root, list(formats))
        if not is_one_file:
            # Numbered text files are chapters, and JSON Lines are often named by the month.
            check_counts(root, [name for name, kind in formats.items() if kind != "text"])
            check_no_gaps(root, [name for name, kind in formats.items() if kind in ("parquet", "archive")])
        if others := sizes.keys() - formats.keys():
            say(f"Passed over {len(others):,} files that are not documents, such as {root / min(others)}.")
        files = [Part(root / name, kind, sizes[name]) for name, kind in formats.items()]
        parts = [part for cut in ahead(partial(_cut, settings), files, threads=8, depth=16) for part in cut]
        named = str(location if location == EMBEDDED_PROSE else location.resolve())
        return cls(named, fingerprint([(name, sizes[name]) for name in formats]), parts, settings.column)

    def documents(self, number: int) -> Iterator[str]:
        """Of one part, without the empty ones."""
        file, kind, _, start, stop = self.parts[number]
        if kind == "text":
            texts = readers.whole_file(file)
        elif kind == "archive":
            texts = readers.archive(file)
        elif kind == "parquet":
            texts = readers.parquet_rows(file, start, stop or 0, self.column)
        else:
            texts = readers.lines(file, start, stop, self.column if kind == "jsonl" else None)
        return (readers.unix_lines(text) for text in texts if text and not text.isspace())


def _check_one_split(root: Location, names: list[str]) -> None:
    """Joined, a data set's test split would be trained on."""
    held_out = [name for name in names if splits_in(name) - {"train"}]
    if held_out and all(map(splits_in, names)) and len(held_out) < len(names):
        raise UserError(
            f"{root} holds training files, and others such as {held_out[0]}. Give a file or folder with only the "
            "training documents; the last of those are set aside for validation."
        )


def _format_of(path: str, was_named: bool) -> Format | None:
    name = path.rpartition("/")[2].lower()
    compression = next((suffix for suffix in COMPRESSIONS if name.endswith(suffix)), "")
    stem, dot, extension = name.removesuffix(compression).rpartition(".")
    if not was_named and (stem or extension) in _ABOUT_THE_DATA:
        return None
    if extension == "json" and (compression or was_named):  # a plain .json in a folder describes the data set
        return "jsonl"
    return _FORMATS.get(dot + extension) or ("archive" if compression == ".xz" else None)


def _cut(settings: TokenizeSettings, whole: Part) -> list[Part]:
    """Only a plain file of lines, or a Parquet file, can be entered in the middle."""
    file, kind, size, most = whole.file, whole.format, whole.size, -(-settings.shard_bytes // _PARTS_IN_A_SHARD)
    if kind == "text" and settings.documents == "line":
        kind = "lines"
    if kind == "parquet":
        with readers.parquet_file(file) as table:
            if settings.column not in table.schema_arrow.names:
                raise readers.no_column(str(file), settings.column, table.schema_arrow.names)
            groups = [table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups)]
        step = max(1, most * len(groups) // max(1, sum(groups)))
        return [
            Part(file, kind, sum(groups[at : at + step]), at, min(at + step, len(groups)))
            for at in range(0, len(groups), step)
        ]
    if kind in ("lines", "jsonl") and file.suffix.lower() not in COMPRESSIONS:
        return [Part(file, kind, min(most, size - at), at, at + most) for at in range(0, size, most)]
    return [Part(file, kind, size)]
