"""`manifest.json` lists a folder's contents. It is written last, so a folder that has one is complete."""

import json
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel

from dit.weights.native import FORMAT_VERSION
from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location, sha256_of, statuses_in, write_json
from infra.telemetry.terminal import progress
from pipeline.identity import format_1
from pipeline.identity.code import Code
from pipeline.identity.content import file_sha256

MANIFEST = "manifest.json"
Kind = Literal["latents", "tokens", "samples", "texts", "run", "checkpoint", "sweep", "export"]


class FileRecord(BaseModel, frozen=True):
    name: str
    size: int
    sha256: str
    count: int | None = None
    """The number of examples in a shard."""
    content: str | None = None
    """A hash of the images or documents that the shard was made from."""
    stamp: str | None = None
    """A hash of the source files' metadata. It differs between copies of a source, so manifests store it separately."""
    inputs: str | None = None
    """A fingerprint of the images' file sizes, by which a run of format 1 identifies its data."""
    skipped: tuple[str, ...] = ()
    """The unreadable images that were left out."""
    tokens: int | None = None
    documents: int | None = None

    @classmethod
    def of(cls, name: str, file: Location, /, **details: Any) -> Self:
        """Describe a file. Where possible, pass the local file before it is uploaded, to avoid reading it back."""
        return cls(name=name, size=file.stat().st_size, sha256=sha256_of(file), **details)

    def damage(self, folder: Location, *, checksum: bool) -> str | None:
        file = folder / self.name
        try:
            size = file.stat().st_size
        except FileNotFoundError:
            return "is missing"
        if size != self.size:
            return f"has {size:,} bytes where the manifest says {self.size:,}"
        return "does not match its checksum" if checksum and sha256_of(file) != self.sha256 else None


class Stored(BaseModel, frozen=True):
    """The fields that `manifest.json` and `settings.json` share."""

    format_version: int = FORMAT_VERSION
    kind: Kind
    settings: dict[str, Any]
    code: tuple[Code, ...] = ()
    """Every version of the code that has written to the folder, oldest first."""

    @classmethod
    def from_file(cls, file: Location, *kinds: Kind) -> Self:
        try:
            content = json.loads(file.read_bytes())
            if content["format_version"] > FORMAT_VERSION:
                raise UserError(f"{file} was written by a newer dit-suite. Upgrade to read it.")
            if content["kind"] not in kinds:
                raise UserError(f"{file.parent} is a {content['kind']} folder, where a {kinds[0]} folder is needed.")
            if content["format_version"] == 1 and content["kind"] in ("latents", "tokens", "run"):
                content["settings"] |= format_1.MARK
            return cls.model_validate(content)
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{file} is damaged, or was not written by dit-suite. Restore it, or choose another folder."
            ) from None

    def to_file(self, file: Location) -> None:
        write_json(file, {"format_version": self.format_version} | self.model_dump(mode="json", exclude_defaults=True))


class Manifest(Stored, frozen=True):
    files: list[FileRecord]

    def write(self, folder: Location) -> None:
        self.to_file(folder / MANIFEST)


def verify(folder: Location, files: Iterable[FileRecord], remedy: str, *, checksum: bool, show: bool = False) -> None:
    records = list(files)
    findings = prefetch(lambda record: record.damage(folder, checksum=checksum), records, threads=8, depth=16)
    with progress("Checking files", len(records), show=show) as advance:
        for record, damage in zip(records, findings, strict=True):
            if damage:
                raise UserError(f"{folder / record.name} {damage}. {remedy}")
            advance(1)


def verify_rewritten(folder: Location, files: Iterable[FileRecord], remedy: str) -> None:
    """Verify the checksums of only those files that changed after the manifest was written."""
    statuses = statuses_in(folder)
    written = statuses[MANIFEST].st_ctime_ns
    later = [each for each in files if each.name in statuses and statuses[each.name].st_ctime_ns > written]
    hashes = prefetch(lambda record: file_sha256(folder / record.name), later, threads=8, depth=16)
    for record, sha256 in zip(later, hashes, strict=True):
        if sha256 != record.sha256:
            raise UserError(f"{folder / record.name} does not match its checksum. {remedy}")
