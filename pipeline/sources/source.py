"""A list of images. It is built once and pickled, so that every rank works from the same list."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from infra.background import prefetch
from infra.storage.files import Location
from infra.telemetry.terminal import progress
from pipeline.identity.content import fingerprint
from pipeline.sources.pixels import Unreadable, centre_crop, open_image

DATA = Path(__file__).parent / "data"
NO_LABEL = -1
_LONGEST_KEY = 72  # a tar member's name has at most 100 bytes


class Entry(NamedTuple):
    name: str
    label: int
    size: int = 0
    version: int = 0
    """The version of the image's file, as `version_of` returns it."""


def digest(image: bytes) -> bytes:
    return hashlib.sha256(image).digest()


def content_of(digests: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


@dataclass(frozen=True)
class Source(ABC):
    location: str
    entries: list[Entry]
    classes: list[str]
    """The class names, indexed by label."""
    upright: bool = field(default=True, kw_only=True)
    """Whether to apply each image's EXIF orientation."""

    @property
    def is_remote(self) -> bool:
        return self.location.startswith("s3://")

    @property
    def has_cheap_headers(self) -> bool:
        """Whether headers can be read alone. If not, checking the images up front would read all the data twice."""
        return False

    def in_reading_order(self, indices: list[int]) -> list[int]:
        """Reorder the indices for fast reading. Only sources with slow random access change the order."""
        return indices

    def subset(self, indices: list[int]) -> Self:
        return replace(self, entries=[self.entries[index] for index in indices])

    def title(self, index: int) -> str:
        return f"{self.location}/{self.entries[index].name}"

    @abstractmethod
    def read(self, index: int) -> bytes:
        """Return the bytes of the image's file. This method and `open` may raise `Unreadable`."""

    def open(self, index: int, content: bytes | None = None) -> AbstractContextManager[Image.Image]:
        """Open an image. Pass the result of `read` as `content` to avoid reading it again."""
        return open_image(self.title(index), self.read(index) if content is None else content)

    def pixels(self, index: int, size: int, content: bytes | None = None) -> np.ndarray:
        with self.open(index, content) as image:
            return centre_crop(image, size, upright=self.upright)

    def stamp(self, indices: Sequence[int]) -> str:
        return fingerprint([(each.name, each.size, each.version) for each in map(self.entries.__getitem__, indices)])

    def read_content(self, indices: Sequence[int]) -> str:
        """Hash these images with `content_of`, without decoding them."""

        def digest_of(index: int) -> bytes:
            with suppress(Unreadable):
                return digest(self.read(index))
            return digest(b"")

        return content_of(prefetch(digest_of, indices, threads=16, depth=64))

    def unreadable(self, indices: Sequence[int], *, show: bool = True) -> str:
        """Describe the files whose header cannot be read. A truncated file is detected only when it is decoded."""
        if not self.has_cheap_headers:
            return ""

        def problem(index: int) -> str | None:
            try:
                with self.open(index):
                    return None
            except Unreadable as error:
                return str(error)

        problems = []
        with progress("Checking images", len(indices), show=show and len(indices) > 10_000) as advance:
            for found in prefetch(problem, indices, threads=8, depth=64):
                problems += [found] if found else []
                advance(1)
        return "; ".join(problems[:10]) + (f"; and {len(problems) - 10:,} more" if len(problems) > 10 else "")

    def keys(self) -> list[str]:
        """Return the file stems, made unique and safe for webdataset, which cuts a name at its first dot."""
        repeats: dict[str, int] = {}
        keys = []
        for entry in self.entries:
            key = stem = re.sub(r"[^A-Za-z0-9_-]", "_", PurePosixPath(entry.name).stem)[:_LONGEST_KEY]
            while key in repeats:
                repeats[stem] += 1
                key = f"{stem}-{repeats[stem]}"
            repeats[key] = 1
            keys.append(key)
        return keys


@dataclass(frozen=True)
class PackedSource(Source):
    """A source whose files each hold many images."""

    files: list[Location]
    places: np.ndarray
    """One row per entry, with the index of its file and its position in that file."""

    def subset(self, indices: list[int]) -> Self:
        return replace(super().subset(indices), places=self.places[indices])

    def stamp(self, indices: Sequence[int]) -> str:
        """Include the positions in the stamp, because two ranges of one file may have the same image names."""
        return fingerprint(super().stamp(indices), self.places[list(indices)].tolist())
