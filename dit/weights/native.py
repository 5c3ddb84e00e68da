"""Our own weights: safetensors by parameter name, in a run's `checkpoints/step-N/` folders.

Each file carries its `Description`, so it still loads when it is copied away from its run.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import BinaryIO, Literal, Protocol, Self

from pydantic import BaseModel

from dit.components import Choice, Extension
from dit.errors import WeightsError
from dit.models.config import DiTConfig, ModelConfig
from dit.models.langdit_config import LangDiTConfig

FORMAT_VERSION = 3
METADATA_KEY = "dit-suite"
DEFAULT_VAE = "stabilityai/sd-vae-ft-ema"
BUNDLED_VAE = "bundled:vae"
"""An export names its VAE so, which lies in a folder beside that of the weights."""
DEFAULT_TOKENIZER = "openai-community/gpt2"
GPT2_VOCABULARY = 50_257
LATENT_SCALE = 0.18215
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
WEIGHT_FILES = {"ema.safetensors": "ema", "raw.safetensors": "raw"}
OTHERS_FILES = (
    f"transformer/{DIFFUSERS_WEIGHTS}",
    "transformer/diffusion_pytorch_model.bin",
    "model.safetensors",
    DIFFUSERS_WEIGHTS,
    "diffusion_pytorch_model.bin",
)
"""Where the weights lie in a folder of diffusers' or LangFlow's."""
_LONGEST_HEADER = 100_000_000  # the limit of safetensors

ByChannel = float | tuple[float, ...]
"""One number for all channels, or one for each."""


class PathLike(Protocol):
    """A `pathlib.Path`, or its like on an object store."""

    @property
    def name(self) -> str: ...
    @property
    def parent(self) -> Self: ...
    def __truediv__(self, name: str, /) -> Self: ...
    def resolve(self) -> Self: ...
    def exists(self) -> bool: ...
    def is_file(self) -> bool: ...
    def glob(self, pattern: str, /) -> Iterator[Self]: ...
    def read_bytes(self) -> bytes: ...


class Latents(BaseModel, frozen=True):
    """What sampling must know of the latents that a model was trained on."""

    vae: str = DEFAULT_VAE
    encoder: str | None = None
    """A fingerprint of the VAE's encoder."""
    scale: ByChannel = LATENT_SCALE
    shift: ByChannel = 0.0
    unseen_labels: tuple[int, ...] = ()
    """Labels never trained: the rest of ImageNet's for a subset of it, and the null label without label dropout."""
    class_names: str | None = None
    """A fingerprint of the classes' names."""


class Tokens(BaseModel, frozen=True):
    """What sampling must know of the tokens that a model was trained on."""

    tokenizer: str = DEFAULT_TOKENIZER
    fingerprint: str | None = None
    """A hash of the tokenizer's table of tokens."""
    packing: Literal["crops", "wrapped"] = "wrapped"

    def are_of(self, tokenizer: str, fingerprint: str | None) -> bool:
        return (self.fingerprint or self.tokenizer) in (fingerprint, tokenizer)


class Description(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    model: DiTConfig | LangDiTConfig
    kind: Literal["ema", "raw"]
    step: int | None = None
    latents: Latents = Latents()
    tokens: Tokens | None = None
    trained_in_fp8: bool = False
    """Whether any of its steps was computed in fp8."""


def describe(file: PathLike, metadata: dict[str, str]) -> Description:
    stored = json.loads(metadata[METADATA_KEY])
    if stored["format_version"] > FORMAT_VERSION:
        raise WeightsError(f"{file} was written by a newer dit-suite. Upgrade to read it.")
    if stored.get("latents", {}).get("vae") == BUNDLED_VAE:
        stored["latents"]["vae"] = str(file.parent.parent / "vae")
    return Description(**stored)


def read_metadata(stream: BinaryIO) -> dict[str, str]:
    """Parse the header of a safetensors file, as the library reads only local files. A bad one gives nothing."""
    try:
        length = int.from_bytes(stream.read(8), "little")
        return json.loads(stream.read(min(length, _LONGEST_HEADER)))["__metadata__"]
    except (ValueError, LookupError, TypeError):
        return {}


def damaged(file: PathLike) -> WeightsError:
    return WeightsError(f"{file} is missing or does not match its checksum. Restore it, or pick another step.")


def check_choice(path: PathLike, description: Description, step: int | None, ema: bool) -> None:
    if not ema and description.kind == "ema":
        raise WeightsError(f"{path} holds only EMA weights, not the raw ones.")
    if step is not None and step != description.step:
        raise WeightsError(f"{path} is not of step {step}. To pick a step, give the run's folder.")


def check_extensions(file: PathLike, config: ModelConfig, given: Collection[Extension]) -> None:
    """Weights only name the code that they need. It runs if the user has named it too."""
    for name, choice in config.components.items():
        if choice.sha256 not in {extension.sha256 for extension in given}:
            copy = recorded_copy(file.parent.parent.parent, choice)
            raise WeightsError(
                f"{file} needs `{name}` from {choice.file}, as that was in training, and weights never run code. "
                + (f"The run has a copy. If you trust it, name {copy}" if copy.is_file() else "Name that file")
                + " in `extensions`, or after --extensions."
            )


def recorded_copy[Place: PathLike](run: Place, choice: Choice) -> Place:
    return run / "extensions" / f"{choice.sha256[:8]}-{choice.file}"


def checkpoint_folder[Place: PathLike](run: Place, step: int) -> Place:
    return run / "checkpoints" / f"step-{step:08d}"


def checkpoints[Place: PathLike](run: Place) -> dict[int, Place]:
    """The complete checkpoints by step, oldest first. The manifest is written last, so it marks them."""
    folders = (manifest.parent for manifest in run.glob("checkpoints/step-*/manifest.json"))
    steps = {folder.name.removeprefix("step-"): folder for folder in folders}
    return dict(sorted((int(step), folder) for step, folder in steps.items() if step.isdecimal()))


def weights_file[Place: PathLike](path: Place, step: int | None, ema: bool) -> tuple[Place, str | None]:
    """The file that a run, checkpoint or file name stands for, and the SHA-256 that its manifest, if any, records."""
    if not path.exists():
        raise WeightsError(f"{path} does not exist. Give a run, one of its checkpoints or a weights file.")
    if path.is_file():
        return path, _recorded_beside(path)
    is_checkpoint = (path / "ema.safetensors").exists()
    if not is_checkpoint and not (path / "checkpoints").exists():
        for name in OTHERS_FILES:
            if (path / name).is_file():
                return path / name, _recorded_beside(path / name)
    folder = path if is_checkpoint else _pick_checkpoint(path, step)
    file = folder / ("ema.safetensors" if ema else "raw.safetensors")
    try:
        recorded = {
            entry["name"]: entry["sha256"] for entry in json.loads((folder / "manifest.json").read_bytes())["files"]
        }
    except (FileNotFoundError, ValueError, KeyError):
        raise WeightsError(f"{folder} has no readable manifest, so it is incomplete. Pick another step.") from None
    if file.name not in recorded:
        raise WeightsError(f"{folder} is a snapshot, which keeps only the EMA weights. Ask for those, or a later step.")
    if not file.is_file():
        raise damaged(file)
    return file, recorded[file.name]


def _recorded_beside(file: PathLike) -> str | None:
    """Find its hash in a checkpoint's or an export's manifest. Other programs write a manifest.json too."""
    for folder, name in ((file.parent, file.name), (file.parent.parent, f"{file.parent.name}/{file.name}")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            manifest = json.loads((folder / "manifest.json").read_bytes())
            if manifest["kind"] in ("checkpoint", "export"):
                return {entry["name"]: entry["sha256"] for entry in manifest["files"]}[name]
    return None


def _pick_checkpoint[Place: PathLike](run: Place, step: int | None) -> Place:
    found = checkpoints(run)
    if not found:
        hint = f"The run is {run / 'run'}." if checkpoints(run / "run") else "Give the folder that `dit train` wrote."
        raise WeightsError(f"{run} holds no complete checkpoint. {hint}")
    if step is not None and step not in found:
        raise WeightsError(f"{run} has no checkpoint of step {step}. It has {', '.join(map(str, found))}.")
    return found[max(found) if step is None else step]
