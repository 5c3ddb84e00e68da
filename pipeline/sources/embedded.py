"""The 2,000 Fashion-MNIST images that ship with the package. See data/NOTICE for their licence."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image

from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.sources.source import DATA, Entry, Source


@dataclass(frozen=True)
class EmbeddedSource(Source):
    images: np.ndarray

    @classmethod
    def load(cls) -> Self:
        with np.load(DATA / "fashion-mnist.npz") as stored:
            entries = [Entry(f"fashion-{index:04d}", label) for index, label in enumerate(stored["labels"].tolist())]
            return cls(str(EMBEDDED_SOURCE), entries, stored["classes"].tolist(), stored["images"])

    def open(self, index: int) -> AbstractContextManager[Image.Image]:
        return nullcontext(Image.fromarray(self.images[index]))
