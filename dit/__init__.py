"""The mathematics of diffusion transformers, in plain PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from dit.errors import WeightsError

if TYPE_CHECKING:
    from dit.models.dit import DiT
    from dit.models.langdit import LangDiT


def load(path: str | Path, *, step: int | None = None, ema: bool = True, heads: int | None = None) -> DiT | LangDiT:
    """Return a float32 model in eval mode from a run or checkpoint, or DiT's or LangFlow's files, folder or Hub name.

    `step` picks a run's checkpoint (default: the newest). `ema=False` gives the raw weights.
    `heads` is for files in the authors' format whose width is none of S, B, L and XL.
    """
    from dit.weights.hub import local_weights
    from dit.weights.loading import load_weights  # torch takes a second to import, and `dit --help` needs none

    if "://" in str(path):
        raise WeightsError(f"{path} is not on this machine. Copy a checkpoint's ema.safetensors here, and load that.")
    return load_weights(local_weights(Path(path).expanduser()), step=step, ema=ema, heads=heads).model
