"""What to time, and how a measurement is taken."""

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from dit.models.config import DiTConfig
from dit.models.langdit_config import LangDiTConfig
from infra.devices import default_device, synchronize
from pipeline.settings.stages import ModelSettings
from pipeline.settings.text import LangDiTSettings

ON_GPU = default_device().type == "cuda"
REPEATS = 3


@dataclass(frozen=True)
class Case:
    model: str = "XL/2" if ON_GPU else "S/2"
    """One of the paper's twelve."""
    batch: int = 32 if ON_GPU else 16
    """For training and sampling."""
    size: int = 256
    """Image size, in pixels."""
    steps: int = 30 if ON_GPU else 4
    """Training or denoising steps in each timed loop."""
    images: int = 2048 if ON_GPU else 32
    """Images to encode."""
    source: Path | None = None
    """Class folders of photographs, or for `text-quality` documents. Default: generated JPEGs."""
    random_vae: bool = False
    """Build the VAE with random weights, on a machine that cannot download it."""
    text_shape: tuple[int, int, int] = (12, 768, 1024) if ON_GPU else (4, 256, 256)
    """LangDiT's depth, width and length."""
    text_batch: int = 32 if ON_GPU else 8
    vocabulary: int = 50_257
    s3: str | None = None
    """An s3:// folder that the `s3` benchmark may write in."""

    @property
    def config(self) -> DiTConfig:
        return ModelSettings(name=self.model).config(self.size, classes=1000)

    @property
    def text_config(self) -> LangDiTConfig:
        depth, width, length = self.text_shape
        return LangDiTSettings(depth=depth, width=width, heads=width // 64, length=length).config(self.vocabulary)

    @property
    def text_size(self) -> str:
        return "{} x {}, length {}, ".format(*self.text_shape) + f"batch {self.text_batch}"


class Row(NamedTuple):
    work: str
    ours: float
    baseline: float
    baseline_name: str


def rate(work: Callable[[], Any], items: int) -> float:
    """Items a second: the median of a few runs, after one that warms up."""
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        synchronize(default_device())
        seconds.append(time.perf_counter() - start)
    return items / median(seconds[1:])


def isolated(measure: Callable[..., Any], *arguments: Any) -> Any:
    """In a process of its own, so that no side inherits the other's memory or compiled code."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def run_dit(*arguments: object) -> None:
    subprocess.run(
        [sys.executable, "-m", "pipeline", *map(str, arguments), "--launcher=local", "--ranks-per-node=1"], check=True
    )


def allow_tf32() -> None:
    torch.backends.cuda.matmul.allow_tf32 = True
