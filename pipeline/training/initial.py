"""Starting a run from another model's weights."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from dit.models.base import Transformer
from dit.models.config import SIZES
from dit.weights.native import Description
from infra.errors import UserError
from infra.storage.files import Location
from pipeline.folders import differences
from pipeline.weights import Weights, fetched, identify

_MAY_DIFFER = {"classes", "latent_size", "length", "dropout"}
"""Positions are tables that no model learns, so they simply reach further."""
_CLASS_TABLE = "class_embedding.weight"


@dataclass(frozen=True)
class Initial:
    weights: Weights
    has_other_classes: bool
    summary: str

    @classmethod
    def of(cls, location: Location, wanted: Description) -> Self:
        # At one of the paper's widths, an authors' file implies its heads.
        is_papers = any(size.width == wanted.model.width for size in SIZES.values())
        weights = identify(fetched(location), step=None, ema=True, heads=None if is_papers else wanted.model.heads)
        found = weights.description
        if type(found.model) is not type(wanted.model):
            raise UserError(f"{location} and the recipe are not both for images, or both for text.")
        theirs, ours = (each.model.model_dump(mode="json") for each in (found, wanted))
        if listed := "; ".join(differences(theirs, ours, _MAY_DIFFER)):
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
        if found.latents.vae != wanted.latents.vae and not is_bundled:
            summary += f" It was trained on latents of {found.latents.vae}, and these are of {wanted.latents.vae}."
        return cls(weights, has_other_classes, summary)

    def load_into(self, model: Transformer) -> None:
        """A new class starts near the null class, so the network first takes it for an image of any kind."""
        state: dict[str, Tensor] = self.weights.load().state_dict()
        if self.has_other_classes:
            null, fresh = state[_CLASS_TABLE][-1], model.state_dict()[_CLASS_TABLE]
            state[_CLASS_TABLE] = fresh + null
            state[_CLASS_TABLE][-1] = null
        model.load_state_dict(state)
