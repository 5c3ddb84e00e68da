"""One door for every weight format."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from dit.errors import WeightsError
from dit.models.dit import DiT
from dit.weights import authors
from dit.weights.native import FORMAT_VERSION, METADATA_KEY, Description, weights_file


class Weights(NamedTuple):
    model: DiT
    description: Description
    file: Path
    sha256: str


def load_weights(path: Path, *, step: int | None = None, ema: bool = True, heads: int | None = None) -> Weights:
    file, sha256 = weights_file(path, step, ema)
    tensors, metadata = read_tensors(file)
    try:
        if METADATA_KEY in metadata:
            description = _describe(file, json.loads(metadata[METADATA_KEY]))
        else:
            description, tensors = _from_authors(tensors, ema, heads)
        model = DiT.from_weights(description.model, tensors)
    except (KeyError, RuntimeError) as error:
        raise WeightsError(
            f"{file} is not a DiT in our format or its authors': missing or misshapen {error}"
        ) from error
    if not ema and description.kind == "ema":
        raise WeightsError(f"{file} holds only EMA weights, not the raw ones.")
    if step is not None and step != description.step:
        raise WeightsError(f"{path} is not of step {step}. To pick a step, give the run's folder.")
    return Weights(model.eval(), description, file, sha256)


def read_tensors(file: Path) -> tuple[dict, dict[str, str]]:
    """The content of a safetensors or PyTorch file, and its metadata."""
    if file.suffix != ".safetensors":
        return authors.read_pickle(file), {}
    try:
        with safe_open(file, "pt") as stored:
            return {name: stored.get_tensor(name) for name in stored.offset_keys()}, stored.metadata() or {}
    except SafetensorError as error:
        raise WeightsError(f"{file} is not a whole safetensors file ({error}). Copy it again.") from error


def _describe(file: Path, stored: dict) -> Description:
    if stored["format_version"] > FORMAT_VERSION:
        raise WeightsError(f"{file} was written by a newer dit-suite. Upgrade to read it.")
    return Description(**stored)


def _from_authors(content: dict, ema: bool, heads: int | None) -> tuple[Description, dict[str, Tensor]]:
    kind: Literal["ema", "raw"] = "ema"  # the bare state dicts that they released are EMA weights
    if "ema" in content:
        content, kind = (content["ema"], "ema") if ema else (content["model"], "raw")
    config, tensors = authors.convert(content, heads)
    return Description(model=config, kind=kind), tensors
