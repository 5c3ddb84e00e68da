"""List a set of text files, and divide them into parts that can be read independently."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location, version_of
from infra.telemetry.terminal import say
from pipeline.identity.content import fingerprint
from pipeline.settings.splits import Split, split_of
from pipeline.settings.text import EMBEDDED_PROSE, TokenizeSettings
from pipeline.sources.completeness import check_counts, check_no_gaps
from pipeline.sources.listing import list_files
from pipeline.sources.source import DATA, Entry
from pipeline.sources.tables import open_table
from pipeline.text import readers
from pipeline.text.readers import COMPRESSIONS, Format
from pipeline.text.selection import format_of, select

_PARTS_IN_A_SHARD = 16  # parts are small because the one in which validation begins is read twice
_SETTINGS_FOR = {"column": {"jsonl", "table"}, "documents": {"text"}}


class Part(NamedTuple):
    file: Location
    format: Format
    size: int
    """The size in bytes on disk, or the uncompressed size for a table."""
    start: int = 0
    stop: int | None = None
    version: int = 0
    split: Split | None = None
    """The split to keep, if the rows have a `split` field."""


@dataclass(frozen=True)
class Corpus:
    location: str
    layout: str
    """A fingerprint of the files' names and sizes, which determine the shard boundaries."""
    parts: list[Part]
    column: str
    idle: tuple[str, ...]
    """The settings that apply to none of these files."""

    @classmethod
    def open(cls, location: Location, settings: TokenizeSettings, *, as_format_1: bool = False) -> Self:
        """List the corpus. `as_format_1` ignores end-of-text markers and `split` fields, as format 1 did."""
        files, entries = _files(location, settings.split)
        if not files:
            raise UserError(f"{location} holds no .txt, .jsonl, .parquet, .arrow or .tar file, plain or compressed.")
        kinds = {part.format for part in files.values()}
        idle = tuple(name for name, needs in _SETTINGS_FOR.items() if not kinds & needs)
        for name in idle:
            if getattr(settings, name) != getattr(TokenizeSettings(), name):
                raise UserError(f"No file of {location} has a use for --{name}, so it would do nothing. Leave it out.")
        wholes = []
        for name, part in files.items():
            if as_format_1 and part.format == "text" and settings.documents == "file":
                part = part._replace(format="whole")
            split = None if as_format_1 or settings.split == "all" else settings.split or split_of(name) or "train"
            wholes.append(part._replace(version=entries[name].version, split=split))
        parts = [part for cut in prefetch(partial(_cut, settings), wholes, threads=8, depth=16) for part in cut]
        named = str(location if location == EMBEDDED_PROSE else location.resolve())
        return cls(
            named, fingerprint([(name, part.size) for name, part in files.items()]), parts, settings.column, idle
        )

    def stamp(self, numbers: Iterable[int] | None = None) -> str:
        """Hash the file metadata and reading options of the given parts, or of all parts."""
        parts = self.parts if numbers is None else [self.parts[number] for number in numbers]
        return fingerprint(self.column, [(part.file.name, *part[1:]) for part in parts])

    def documents(self, number: int) -> Iterator[str]:
        """Yield the non-empty documents of one part."""
        file, kind, _, start, stop, _, split = self.parts[number]
        if kind == "whole":
            texts = readers.whole_file(file)
        elif kind == "text":
            texts = readers.separated(file, start, stop)
        elif kind == "archive":
            texts = readers.archive(file)
        elif kind == "table":
            texts = readers.rows(file, start, stop or 0, self.column, split)
        else:
            texts = readers.lines(file, start, stop, self.column if kind == "jsonl" else None, split)
        return (readers.unix_lines(text) for text in texts if text and not text.isspace())


def _files(location: Location, split: str | None) -> tuple[dict[str, Part], dict[str, Entry]]:
    """Return two dicts by file name: each document file as a single part, and the file system's metadata."""
    root = DATA / "prose.jsonl.xz" if location == EMBEDDED_PROSE else location.resolve()
    if root.is_file():
        # In the Hub's cache, the path is a symlink to a file without an extension.
        kind, status = format_of(root.name, was_named=True) or format_of(location.name, was_named=True), root.stat()
        file = root if format_of(root.name, was_named=True) else location.absolute()
        entries = {file.name: Entry(file.name, 0, status.st_size, version_of(status))}
        return {file.name: Part(file, kind, status.st_size)} if kind else {}, entries
    if not root.is_dir():
        raise UserError(f"{location.absolute()} does not exist. Give a file or a folder of documents.")
    entries = {entry.name: entry for entry in list_files(root)}
    formats = select(root, list(entries), split) if any(map(format_of, entries)) else {}
    # Numbered text files may be chapters, and JSON Lines files are often named by month, so gaps are allowed there.
    check_counts(root, [name for name, kind in formats.items() if kind != "text"])
    check_no_gaps(root, [name for name, kind in formats.items() if kind in ("table", "archive")])
    if formats and (others := entries.keys() - formats.keys()):
        say(f"Passed over {len(others):,} files that are not documents of the set, such as {root / min(others)}.")
    return {name: Part(root / name, kind, entries[name].size) for name, kind in formats.items()}, entries


def _cut(settings: TokenizeSettings, whole: Part) -> list[Part]:
    """Divide a file into parts. That works for tables, and for uncompressed files of lines or delimited documents."""
    file, size, most = whole.file, whole.size, -(-settings.shard_bytes // _PARTS_IN_A_SHARD)
    if whole.format == "text" and settings.documents == "line":
        whole = whole._replace(format="lines")
    if whole.format == "table":
        with open_table(file) as table:
            if settings.column not in table.schema.names:
                raise readers.no_column(str(file), settings.column, table.schema.names)
            groups = [unpacked for _, unpacked in table.groups]
        step = max(1, most * len(groups) // max(1, sum(groups)))
        return [
            whole._replace(size=sum(groups[at : at + step]), start=at, stop=min(at + step, len(groups)))
            for at in range(0, len(groups), step)
        ]
    if whole.format in ("archive", "whole") or file.suffix.lower() in COMPRESSIONS:
        return [whole]
    if whole.format == "text" and not (size > most and readers.is_separated(file)):
        return [whole]
    return [whole._replace(size=min(most, size - at), start=at, stop=at + most) for at in range(0, size, most)]
