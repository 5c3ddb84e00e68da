"""Image sample shards, which hold `INDEX.png` and `INDEX.cls`, and their export as a preview or an .npz file."""

import io
import math
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from infra.storage.files import Location
from pipeline.shards.format import ShardManifest, read_in_order

PREVIEW, NPZ = "preview.png", "samples.npz"
_PREVIEW_PIXELS = 2048
_PREVIEW_COLUMNS = 10


def to_payload(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)  # every level is lossless, and this one is fastest
    return buffer.getvalue()


def read_images(folder: Location, manifest: ShardManifest) -> Iterator[tuple[np.ndarray, int]]:
    """Yield each sample's pixels and label."""
    for sample in read_in_order(folder, manifest):
        yield np.asarray(Image.open(io.BytesIO(sample["png"]))), int(sample["cls"])


def write_preview(file: Path, folder: Location, manifest: ShardManifest) -> None:
    """Write a grid of the first samples, in row-major order."""
    size = manifest.settings["size"]
    side = max(1, min(_PREVIEW_COLUMNS, _PREVIEW_PIXELS // size))
    images = [pixels for pixels, _ in islice(read_images(folder, manifest), side**2)]
    columns = min(side, len(images))
    grid = Image.new("RGB", (columns * size, math.ceil(len(images) / columns) * size), "white")
    for position, pixels in enumerate(images):
        grid.paste(Image.fromarray(pixels), (position % columns * size, position // columns * size))
    grid.save(file)


def write_npz(file: Path, folder: Location, manifest: ShardManifest) -> None:
    """Write ADM's format: `arr_0` is uint8 (N, H, W, 3), `arr_1` the labels. It streams, as 50,000 images are 10 GB."""
    size, labels = manifest.settings["size"], []
    with zipfile.ZipFile(file, "w") as archive:  # a bare ZipInfo has a fixed timestamp, so the bytes are reproducible
        with archive.open(zipfile.ZipInfo("arr_0.npy"), "w", force_zip64=True) as stream:
            header = {"descr": "|u1", "fortran_order": False, "shape": (manifest.count, size, size, 3)}
            np.lib.format.write_array_header_1_0(stream, header)
            for pixels, label in read_images(folder, manifest):
                stream.write(pixels.tobytes())
                labels.append(label)
        with archive.open(zipfile.ZipInfo("arr_1.npy"), "w") as stream:
            np.save(stream, np.array(labels, np.int64))
