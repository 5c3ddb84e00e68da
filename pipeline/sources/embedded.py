"""The 2,000 Fashion-MNIST images that ship with the package. See data/NOTICE for their licence."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from infra.storage.files import version_of
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.sources.source import DATA, Entry, Source


@dataclass(frozen=True)
class EmbeddedSource(Source):
    images: np.ndarray

    @classmethod
    def load(cls) -> Self:
        with np.load(file := DATA / "fashion-mnist.npz") as stored:
            labels, version = enumerate(stored["labels"].tolist()), version_of(file.stat())
            entries = [Entry(f"fashion-{index:04d}", label, 0, version) for index, label in labels]
            return cls(str(EMBEDDED_SOURCE), entries, stored["classes"].tolist(), stored["images"])

    def read(self, index: int) -> bytes:
        return self.images[index].tobytes()

    def open(self, index: int, content: bytes | None = None) -> AbstractContextManager[Image.Image]:
        return nullcontext(Image.fromarray(self.images[index]))
