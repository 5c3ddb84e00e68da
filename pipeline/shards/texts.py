"""Text sample shards, which hold `INDEX.txt` and `INDEX.tokens.npy`, and their preview."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from infra.storage.files import Location
from pipeline.shards.format import ShardManifest, read_in_order

PREVIEW = "preview.txt"
_PREVIEW_SAMPLES = 4


def read_texts(folder: Location, manifest: ShardManifest) -> Iterator[tuple[str, np.ndarray]]:
    return (
        (sample["txt"].decode(), np.load(io.BytesIO(sample["tokens.npy"])))
        for sample in read_in_order(folder, manifest)
    )


def write_preview(file: Path, folder: Location, manifest: ShardManifest) -> None:
    first = enumerate(islice(read_texts(folder, manifest), _PREVIEW_SAMPLES))
    file.write_text("\n".join(f"--- Sample {number} ---\n{text}\n" for number, (text, _) in first), "utf-8")
