"""Which weights a request means, fixed by their hash before any rank loads them."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from dit.components import Extension
from dit.execution import Execution
from dit.models.base import Transformer
from dit.weights import native
from dit.weights.hub import local_weights
from dit.weights.loading import Loaded, adopt, load_weights
from dit.weights.native import Description
from dit.weights.posthoc import Average, average_for
from infra.errors import UserError
from infra.storage.files import Location, local_copy
from infra.telemetry.terminal import say
from pipeline.folders.extensions import with_trusted
from pipeline.identity.content import fingerprint, once_per_command, stamp_of
from pipeline.identity.networks import find_tokenizer, find_vae


class Weights(NamedTuple):
    file: Location
    sha256: str
    description: Description
    heads: int | None
    extensions: tuple[Extension, ...] = ()
    average: Average[Location] | None = None
    """A post-hoc EMA, which replaces the file's own weights."""

    def with_ema_width(self, width: float | None) -> Self:
        return self._replace(average=average_for(self.file, self.description, width)) if width else self

    @property
    def average_identity(self) -> str | None:
        return self.average and fingerprint(self.average.width, [part.sha256 for part in self.average.parts])

    def say_how_averaged(self) -> None:
        if average := self.average:
            say(
                f"The EMA of width {average.width:g} is mixed from {len(average.parts)} saved averages. "
                f"Its profile over the steps is {average.error:.1%} from the exact one."
            )

    @property
    def named(self) -> dict[str, Any]:
        described = self.description
        return {
            "location": str(self.file.resolve()),
            "kind": described.kind,
            "step": described.step,
            "sha256": self.sha256,
            "trained_in_fp8": described.trained_in_fp8,
        }

    def load(self) -> Loaded:
        with local_copy(self.file) as file:
            loaded = load_weights(
                file, ema=self.description.kind == "ema", heads=self.heads, extensions=self.extensions
            )
        if loaded.sha256 != self.sha256:
            raise UserError(
                f"{self.file} does not match its checksum: it is damaged, or has changed since the work began. "
                "Restore it, or choose another folder for new weights."
            )
        if self.average:
            adopt(loaded, self.average, local_copy)
        return loaded


def fetched(model: Location) -> Location:
    """As a user typed it, it may be a name on the Hugging Face Hub."""
    return local_weights(model) if isinstance(model, Path) else model


def find_weights(model: Location) -> None:
    """Fetch them, and refuse a place that has none, without reading them."""
    native.weights_file(fetched(model), None, ema=True)


def identify(
    model: Location, step: int | None, ema: bool, heads: int | None = None, extensions: tuple[Extension, ...] = ()
) -> Weights:
    """A run's weights are not read here: their manifest has the hash."""
    file, sha256 = native.weights_file(model, step, ema)
    metadata = {}
    if file.name.endswith(".safetensors"):
        with file.open("rb") as stream:
            metadata = native.read_metadata(stream)
    if native.METADATA_KEY in metadata:
        description = native.describe(file, metadata)
        native.check_extensions(file, description.model, extensions := with_trusted(description.model, extensions))
    if sha256 is None or file.name not in native.WEIGHT_FILES:
        description, sha256 = _read(file, stamp_of(file), ema, heads, extensions)
    elif native.METADATA_KEY not in metadata:
        raise native.damaged(file)
    native.check_choice(model, description, step, ema)
    if heads not in (None, description.model.heads):
        raise UserError(f"{file} says that it has {description.model.heads} heads. Leave `heads` out.")
    found: dict[str, Any] = {"latents": find_vae(description.latents, file)}
    if tokens := description.tokens:
        found["tokens"] = tokens.model_copy(update={"tokenizer": find_tokenizer(tokens.tokenizer, file)})
    return Weights(file, sha256, description.model_copy(update=found), heads, extensions)


@once_per_command
def _read(file: Location, stamp: str, ema: bool, heads: int | None, extensions: tuple) -> tuple[Description, str]:
    with local_copy(file) as copy:
        loaded = load_weights(copy, ema=ema, heads=heads, extensions=extensions)
    return loaded.description, loaded.sha256


def prepare_for_sampling[Model: Transformer](model: Model, device: torch.device, execution: Execution) -> Model:
    model = model.cast_weights(execution.dtype).to(device).eval().requires_grad_(False).set_execution(execution)
    if execution.compile:
        for block in model.blocks:  # they share one compilation, where the whole model would take minutes
            block.compile(fullgraph=True, dynamic=False)
    return model
