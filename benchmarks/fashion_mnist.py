"""Fashion-MNIST as class folders, from the files of Debian's `dataset-fashion-mnist`.

python -m benchmarks.fashion_mnist OUT
"""

import gzip
from pathlib import Path

import numpy as np
import tyro
from PIL import Image


def main(out: Path, /, idx: Path = Path("/usr/share/datasets/fashion-mnist")) -> None:
    """Write the first 10,000 training images to OUT/train, and the first 2,000 test images to OUT/test."""
    for split, prefix, count in (("train", "train", 10_000), ("test", "t10k", 2_000)):
        images = _values(idx / f"{prefix}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28)
        for number, label in enumerate(_values(idx / f"{prefix}-labels-idx1-ubyte.gz", header=8)[:count]):
            (folder := out / split / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(images[number]).save(folder / f"{number:05d}.png")


def _values(file: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header)


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks.fashion_mnist")
