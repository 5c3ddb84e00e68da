"""Our own weights: safetensors by parameter name, in a run's `checkpoints/step-N/` folders.

Each file carries its `Description`, so it still loads when it is copied away from its run.
"""

import hashlib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from dit.errors import WeightsError
from dit.models.config import DiTConfig

FORMAT_VERSION = 1
METADATA_KEY = "dit-suite"
DEFAULT_VAE = "stabilityai/sd-vae-ft-ema"
LATENT_SCALE = 0.18215


class Latents(BaseModel, frozen=True):
    """What a model was trained on, as far as sampling must know."""

    vae: str = DEFAULT_VAE
    scale: float = LATENT_SCALE
    unseen_labels: tuple[int, ...] = ()
    """Labels never trained: the rest of ImageNet's for a subset of it, and the null label without label dropout."""


class Description(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    model: DiTConfig
    kind: Literal["ema", "raw"]
    step: int | None = None
    latents: Latents = Latents()


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoints(run: Path) -> dict[int, Path]:
    """The complete checkpoints by step, oldest first. The manifest is written last, so it marks them."""
    folders = (manifest.parent for manifest in run.glob("checkpoints/step-*/manifest.json"))
    steps = {folder.name.removeprefix("step-"): folder for folder in folders}
    return dict(sorted((int(step), folder) for step, folder in steps.items() if step.isdecimal()))


def weights_file(path: Path, step: int | None, ema: bool) -> tuple[Path, str]:
    """The file that a run, checkpoint or file name stands for, and its SHA-256, checked where a manifest has it."""
    if not path.exists():
        raise WeightsError(f"{path} does not exist. Give a run, one of its checkpoints or a weights file.")
    if path.is_file():
        return path, sha256_of(path)
    folder = path if (path / "ema.safetensors").exists() else _pick_checkpoint(path, step)
    file = folder / ("ema.safetensors" if ema else "raw.safetensors")
    try:
        recorded = {
            entry["name"]: entry["sha256"] for entry in json.loads((folder / "manifest.json").read_bytes())["files"]
        }
    except (FileNotFoundError, ValueError, KeyError):
        raise WeightsError(f"{folder} has no readable manifest, so it is incomplete. Pick another step.") from None
    if file.name not in recorded:
        raise WeightsError(f"{folder} is a snapshot, which keeps only the EMA weights. Ask for those, or a later step.")
    if not file.exists() or sha256_of(file) != recorded[file.name]:
        raise WeightsError(f"{file} is missing or does not match its checksum. Restore it, or pick another step.")
    return file, recorded[file.name]


def _pick_checkpoint(run: Path, step: int | None) -> Path:
    found = checkpoints(run)
    if not found:
        hint = f"The run is {run / 'run'}." if checkpoints(run / "run") else "Give the folder that `dit train` wrote."
        raise WeightsError(f"{run} holds no complete checkpoint. {hint}")
    if step is not None and step not in found:
        raise WeightsError(f"{run} has no checkpoint of step {step}. It has {', '.join(map(str, found))}.")
    return found[max(found) if step is None else step]


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
