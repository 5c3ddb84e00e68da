"""Starting a run from another model's weights."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from dit.components import Extension
from dit.errors import WeightsError
from dit.models.config import SIZES
from dit.objectives.base import objective_of
from dit.weights.native import Description, checkpoints, weights_file
from infra.errors import UserError
from infra.storage.files import Location
from pipeline.folders.weights import Weights, fetched, identify
from pipeline.identity.content import file_sha256
from pipeline.identity.differences import differences, flatten
from pipeline.training import ledger

_MAY_DIFFER = {"classes", "latent_size", "length", "dropout", "path_drop", "time_shift"}
"""Positions are tables that no model learns, so they simply reach further."""
_CLASS_TABLE = "class_embedding.weight"


def is_replaced(location: Location, sha256: str) -> bool:
    """Whether other weights lie there now. They may be gone, and their own run may have moved on."""
    if not location.exists():
        return False
    if not location.is_file() and (steps := checkpoints(location).keys() | ledger.saved(location).keys()):
        return not any(
            ledger.has_made(location, step, "ema", sha256) for step in steps
        ) and not ledger.began_in_format_1(location)
    with suppress(WeightsError):
        file, recorded = weights_file(location, None, ema=True)
        return (recorded or file_sha256(file)) != sha256
    return False


@dataclass(frozen=True)
class Initial:
    weights: Weights
    has_other_classes: bool
    summary: str

    @classmethod
    def of(cls, location: Location, wanted: Description, extensions: tuple[Extension, ...] = ()) -> Self:
        # At one of the paper's widths, an authors' file implies its heads.
        is_papers = any(size.width == wanted.model.width for size in SIZES.values())
        weights = identify(fetched(location), None, True, None if is_papers else wanted.model.heads, extensions)
        found = weights.description
        if found.model.task != wanted.model.task:
            raise UserError(f"{location} and the recipe are not both for images, or both for text.")
        theirs, ours = (flatten(each.model.model_dump(mode="json")) for each in (found, wanted))
        # An objective that derives from the one of the weights predicts the same thing.
        is_derived = issubclass(objective_of(wanted.model), objective_of(found.model))
        free = [
            *_MAY_DIFFER,
            *["objective", "formulation"] * is_derived,
            *["teacher_width"] * (not ours.get("class_token")),
        ]
        if listed := "; ".join(differences(theirs, ours, free)):
            raise UserError(f"{location} does not fit the recipe's model: {listed}. Change the recipe to match.")
        if (
            found.tokens
            and wanted.tokens
            and not found.tokens.are_of(wanted.tokens.tokenizer, wanted.tokens.fingerprint)
        ):
            raise UserError(f"{location} was trained with {found.tokens.tokenizer}. Tokenize the data with that.")
        names_differ = found.latents.class_names not in (None, wanted.latents.class_names)
        has_other_classes = names_differ or theirs.get("classes") != ours.get("classes")
        summary = f"Starting from {weights.file}."
        if has_other_classes:
            summary += " The classes differ, so it gets a new class table."
        elif "classes" in ours and not found.latents.class_names:
            summary += " It does not name its classes, and keeps their table."
        is_bundled = found.latents.vae == str(weights.file.absolute().parent.parent / "vae")  # so of no known name
        is_same = found.latents.vae == wanted.latents.vae or is_bundled
        if found.latents.encoder and wanted.latents.encoder:
            is_same = found.latents.encoder == wanted.latents.encoder
        if not is_same:
            summary += f" It was trained on latents of {found.latents.vae}, and these are of {wanted.latents.vae}."
        return cls(weights, has_other_classes, summary)

    def load_into(self, model: Any) -> None:
        """A new class starts near the null class, so the network first takes it for an image of any kind."""
        loaded = self.weights.load()
        state = loaded.model.state_dict() | dict(loaded.objective.named_parameters("objective"))
        if self.has_other_classes:
            null, fresh = state[_CLASS_TABLE][-1], model.state_dict()[_CLASS_TABLE]
            state[_CLASS_TABLE] = fresh + null
            state[_CLASS_TABLE][-1] = null
        model.load_state_dict(model.state_dict() | state)
