"""Streaming readers for the documents in one file, or in a range of one file."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import repeat
from typing import IO, Any, Literal

from infra.errors import UserError
from infra.storage.files import Location
from pipeline.settings.splits import SPLITS, Split, plain_split
from pipeline.sources.members import MOST_TAR_PADDING
from pipeline.sources.tables import open_table

Format = Literal["text", "whole", "lines", "jsonl", "table", "archive"]
LONGEST_DOCUMENT_BYTES = 32 * 2**20
END_OF_TEXT = b"<|endoftext|>"
_SEPARATOR = re.compile(
    rb"(?:^(?:\xef\xbb\xbf)?|(?<=\r))[ \t]*<\|endoftext\|>|<\|endoftext\|>(?=[ \t]*(?:\r|$))", re.MULTILINE
)
"""Matches an end-of-text marker at the start or end of a line. In the middle of a line, it is ordinary text."""
_BLANK_LINES = re.compile(r"\n{3,}")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"))


COMPRESSIONS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


@contextmanager
def opened(file: Location) -> Iterator[IO[bytes]]:
    with file.open("rb") as stream:
        try:
            yield COMPRESSIONS.get(file.suffix.lower(), lambda plain: plain)(stream)
        except (EOFError, OSError, zlib.error, lzma.LZMAError, tarfile.TarError) as error:
            if getattr(error, "errno", None):  # the storage failed, so the file may be intact
                raise
            raise UserError(f"{file} is damaged or cut short ({error}). Copy it again.") from None


def unix_lines(text: str) -> str:
    return re.sub("\r\n?", "\n", text) if "\r" in text else text  # the test is many times faster than the regex


def whole_file(file: Location) -> Iterator[str]:
    with opened(file) as stream:
        yield _decode(stream.read(LONGEST_DOCUMENT_BYTES + 1), file.__str__).strip()


def separated(file: Location, start: int, stop: int | None) -> Iterator[str]:
    """Yield the documents whose preceding end-of-text marker is in the byte range. No markers means one document."""
    with opened(file) as stream:
        position = stream.seek(start - 1) + len(stream.readline()) if start else 0
        document, is_mine = bytearray(), not start
        while line := stream.readline(LONGEST_DOCUMENT_BYTES + 1):
            is_past, position = stop is not None and position >= stop, position + len(line)
            first, *others = _SEPARATOR.split(line) if END_OF_TEXT in line else [line]
            document += first
            for following in others:
                if is_mine:
                    yield _decode(bytes(document), file.__str__).strip()
                if is_past:
                    return
                document, is_mine = bytearray(following), True
            if is_past and not is_mine:
                return
            if len(document) > LONGEST_DOCUMENT_BYTES:
                raise _too_long(str(file))
        if is_mine:
            yield _decode(bytes(document), file.__str__).strip()


def is_separated(file: Location) -> bool:
    """Return whether the first MiB of the file has an end-of-text marker."""
    with opened(file) as stream:
        return bool(_SEPARATOR.search(stream.read(2**20)))


def lines(
    file: Location, start: int, stop: int | None, column: str | None, split: Split | None = None
) -> Iterator[str]:
    """Yield the lines that begin in the byte range. With a `column`, they are JSON and may have a `split` field."""
    with opened(file) as stream:
        position, number = start, 0

        def place() -> str:
            return f"{file}, line {_lines_before(file, start) + number}"

        if start:
            position = stream.seek(start - 1) + len(stream.readline())
        while (stop is None or position < stop) and (line := stream.readline(LONGEST_DOCUMENT_BYTES + 1)):
            position, number = position + len(line), number + 1
            if not column and END_OF_TEXT in line:
                line = _SEPARATOR.sub(b"", line)
            if text := _decode(line, place).strip():
                yield _field(text, column, split, place) if column else text


def _lines_before(file: Location, offset: int) -> int:
    """Count the lines that begin before `offset`. This is needed only for error messages."""
    with file.open("rb") as stream:
        chunks = (stream.read(min(2**24, offset - 1 - at)) for at in range(0, offset - 1, 2**24))
        return sum(chunk.count(b"\n") for chunk in chunks) + (offset > 0)


def _json_line(line: str, place: Callable[[], str]) -> dict:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{place()} is not JSON ({getattr(error, 'msg', error)}). Each line must be one object."
        ) from None
    if not isinstance(record, dict):
        raise UserError(f'{place()} is not a JSON object, such as {{"text": "..."}}.')
    return record


def _field(line: str, column: str, split: Split | None, place: Callable[[], str]) -> str:
    record = _json_line(line, place)
    if column not in record:
        raise no_column(place(), column, list(record))
    if not isinstance(text := record[column], str | None):
        raise UserError(f"{place()}: `{column}` is not text.")
    if text and _SURROGATE_ESCAPE.search(line):  # an unpaired surrogate, where a scraper cut an emoji in half
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text if text and _is_in_split(split, record.get("split")) else ""


def _is_in_split(wanted: Split | None, recorded: object) -> bool:
    return not wanted or SPLITS.get(str(recorded).lower(), wanted) == wanted


def no_column(place: str, column: str, columns: list[str]) -> UserError:
    return UserError(f"{place} has no `{column}`, only {', '.join(columns[:20]) or 'nothing'}. Name it with --column.")


def rows(file: Location, start: int, stop: int, column: str, split: Split | None) -> Iterator[str]:
    """Yield the texts in a range of a table's row groups."""
    with open_table(file) as table:
        groups = range(start, stop)
        splits = list(table.values("split", groups)) if "split" in table.schema.names else repeat(None)
        for text, recorded in zip(table.values(column, groups), splits, strict=False):
            if not isinstance(text, str | None):
                raise UserError(f"{file}: `{column}` is not text. Name the column with --column.")
            if text and len(text) > LONGEST_DOCUMENT_BYTES:
                raise _too_long(f"A row of {file}")
            yield text if text and _is_in_split(split, recorded) else ""


def archive(file: Location) -> Iterator[str]:
    """Yield the documents in a tar of .txt files, or in OpenWebText's tar of .xz files that are such tars."""
    with opened(file) as stream:
        yield from _members(stream, str(file), nested=False)


def _members(stream: IO[bytes], place: str, nested: bool) -> Iterator[str]:
    splits: set[Split | None] = set()
    with tarfile.open(fileobj=stream, mode="r|*", tarinfo=_StrictHeader) as tar:
        while member := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every member in memory
            name, where = member.name.rpartition("/")[2].lower(), f"{place}: {member.name}"
            if not member.isfile() or name.startswith((".", "readme", "license")):
                continue
            splits |= {plain_split(member.name)} - {None}
            if len(splits) > 1:
                raise UserError(f"{place} holds several splits, such as {member.name}. Unpack it first.")
            content = tar.extractfile(member)
            assert content
            if name.endswith(".txt"):
                text = _decode(content.read(LONGEST_DOCUMENT_BYTES + 1), where.__str__)
                yield _BLANK_LINES.sub("\n\n", unix_lines(text)).strip()  # as OpenWebText's own loader does
            elif name.endswith((".xz", ".tar", ".tgz", ".tar.gz")) and not nested:
                yield from _members(content, where, nested=True)
            else:
                raise UserError(
                    f"{where} is not a .txt file, or an archive of them. Unpack {place.split(': ')[0]} first."
                )
        if len(tar.fileobj.read(MOST_TAR_PADDING + 1)) > MOST_TAR_PADDING:
            raise tarfile.ReadError("it goes on after its end")


class _StrictHeader(tarfile.TarInfo):
    """Raises on a truncated or damaged header, which tarfile would treat as the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]  # a whole block of zeros, which is the true end
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def _decode(content: bytes, place: Callable[[], str]) -> str:
    if len(content) > LONGEST_DOCUMENT_BYTES:
        raise _too_long(place())
    with suppress(UnicodeDecodeError):
        if b"\0" not in content[:2]:  # UTF-16 without a BOM would decode, with a NUL beside each letter
            return content.decode("utf-8-sig")
    raise UserError(f"{place()} is not UTF-8 text. Save it as UTF-8.")


def _too_long(place: str) -> UserError:
    return UserError(
        f"{place} is over {LONGEST_DOCUMENT_BYTES // 2**20} MiB, the limit for one document. "
        "Split it, or if it is a text file with a document on each line, add --documents line."
    )
