"""Loads weights of every format."""

import hashlib
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dit.components import Extension, create
from dit.errors import WeightsError
from dit.models.building import build
from dit.objectives.base import objective_of
from dit.weights import authors, diffusers_form, langflow
from dit.weights.native import (
    GPT2_VOCABULARY,
    METADATA_KEY,
    Description,
    Tokens,
    check_choice,
    check_extensions,
    damaged,
    describe,
    weights_file,
)
from dit.weights.posthoc import Average


class Loaded(NamedTuple):
    model: Any
    objective: Any
    description: Description
    file: Path
    sha256: str


def load_weights(
    path: Path,
    *,
    step: int | None = None,
    ema: bool = True,
    heads: int | None = None,
    extensions: Collection[Extension] = (),
) -> Loaded:
    file, recorded = weights_file(path, step, ema)
    sha256 = sha256_of(file)
    if recorded not in (None, sha256):
        raise damaged(file)
    tensors, metadata = read_tensors(file)
    try:
        if METADATA_KEY in metadata:
            description = describe(file, metadata)
        elif langflow.MARK in tensors:
            text, tensors = langflow.convert(tensors)
            tokens = Tokens() if text.vocabulary == GPT2_VOCABULARY else None
            description = Description(model=text, kind="ema", tokens=tokens)
        elif diffusers_form.MARK in tensors:
            description = diffusers_form.describe(file, metadata)
            tensors = diffusers_form.convert(description.model, tensors)
        else:
            description, tensors = authors.read(file, tensors, ema, heads)
        check_extensions(file, config := description.model, extensions)
        model, objective = build(config, tensors), create(objective_of(config), config.components, config)
        own = {name.removeprefix("objective."): x for name, x in tensors.items() if name.startswith("objective.")}
        objective.load_state_dict(own, strict=False)  # Other programs' files, and format 1's, hold no such state.
    except (KeyError, RuntimeError, ValidationError) as error:
        raise WeightsError(
            f"{file} is not a DiT or LangDiT in our format or its authors': missing or misshapen {error}"
        ) from error
    check_choice(path, description, step, ema)
    return Loaded(model.eval(), objective.eval(), description, file, sha256)


def adopt(loaded: Loaded, average: Average, fetch: Callable[[Any], AbstractContextManager[Path]] = nullcontext) -> None:
    """Replace the trained parameters with a post-hoc EMA. Only one of its files is in memory at a time."""
    own = dict(loaded.model.named_parameters()) | dict(loaded.objective.named_parameters("objective"))
    sums: dict[str, Tensor] = {}
    for part in average.parts:
        if not part.file.is_file():
            raise damaged(part.file)
        with fetch(part.file) as file:
            if sha256_of(file) != part.sha256:
                raise damaged(part.file)
            for name, x in read_tensors(file)[0].items():
                if name in own:  # The shares have both signs, so the sum is in float64.
                    sums[name] = part.share * x.double() + sums.get(name, 0)
    for name, total in sums.items():
        own[name].data = total.float()


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_tensors(file: Path) -> tuple[dict, dict[str, str]]:
    """The content of a safetensors or PyTorch file, and its metadata."""
    if file.suffix != ".safetensors":
        return authors.read_pickle(file), {}
    try:
        with safe_open(file, "pt") as stored:
            return {name: stored.get_tensor(name) for name in stored.offset_keys()}, stored.metadata() or {}
    except SafetensorError as error:
        raise WeightsError(f"{file} is not a whole safetensors file ({error}). Copy it again.") from error
