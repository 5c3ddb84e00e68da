"""A report overwrites only files that dit-suite provably wrote, since a user may have a `report.csv` there too."""

import hashlib
from contextlib import suppress

from infra.storage.files import Location, write_bytes
from pipeline.results.drawing import data_url

_RECEIPTS = ".dit-reports"
"""This folder has an empty file for each version that we wrote, named by its hash, so concurrent jobs cannot clash."""
_IN_OUR_PAGES = b'download="report.csv">Download every score as CSV</a>'


def table_beside(page: Location) -> Location:
    return page.with_name(f"{page.name.removesuffix(page.suffix)}.csv")


def someone_elses(page: Location) -> Location | None:
    """Return the page or its CSV if it exists and we did not write it, or if it has been edited since."""
    text, rows = _read(page), _read(table := table_beside(page))
    # Format 1 wrote no receipts, and copying a folder may leave hidden files behind.
    has_receipts = (page.parent / _RECEIPTS / page.name).exists()
    if text is not None and not (_receipt(page, text).is_file() if has_receipts else _IN_OUR_PAGES in text):
        return page
    if rows is None or _receipt(table, rows).is_file():
        return None
    return None if f'"{data_url("text/csv", rows)}"'.encode() in (text or b"") else table


def replace_own(file: Location, content: bytes) -> None:
    if not (receipt := _receipt(file, content)).is_file():
        write_bytes(receipt, b"")
    if _read(file) != content:
        write_bytes(file, content)


def _receipt(file: Location, content: bytes) -> Location:
    return file.parent / _RECEIPTS / file.name / hashlib.sha256(content).hexdigest()[:16]


def _read(file: Location) -> bytes | None:
    with suppress(FileNotFoundError):
        return file.read_bytes()
    return None
