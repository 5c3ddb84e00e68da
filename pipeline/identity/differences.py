"""The one rule for whether a stored result is the one that is asked for: the same settings, and the same inputs."""

import json
import re
from collections.abc import Collection
from typing import Any

_NAMES_OF_INPUTS = {
    "inputs.vae": ("vae",),
    "inputs.decoder": ("decoder",),
    "inputs.tokenizer": ("tokenizer",),
    "inputs.teacher": ("train.teacher",),
    "inputs.guide": ("guide_model", "guide_step"),
    "inputs.data": ("data.fingerprint", "data.tokenizer"),
}
"""Where both sides know an input to be the same, it may be called anything. Where one does not know, these decide."""
_HASHES = {
    "inputs.vae": "the VAE's weights or config differ",
    "inputs.decoder": "the decoder's files differ",
    "shift": "the latents are normalised differently",
    "scale": "the latents are normalised differently",
    "inputs.teacher": "the teacher's weights or config differ",
    "inputs.guide": "the guide's weights differ",
    "inputs.average": "the snapshots that the EMA is mixed from differ",
    "inputs.tokenizer": "the tokenizer's files differ",
    "inputs.data": "the shards hold other data",
    "data.fingerprint": "the shards hold other data",
    "source.file_names": "the images' names or labels differ",
    "source.class_names": "the classes' names differ",
    "source.files": "the source's files differ",
    "weights.sha256": "the weights differ",
    "initial_weights": "the initial weights differ",
}


def differences(there: dict[str, Any], here: dict[str, Any], may_differ: Collection[str] = ()) -> list[str]:
    """Compare flat settings. What only one side names is not compared."""
    same = [name for name in _NAMES_OF_INPUTS if name in there and there[name] == here.get(name)]
    free = {*may_differ, *(alias for name in same for alias in _NAMES_OF_INPUTS[name])}
    differing = (name for name, value in here.items() if name in there and there[name] != value and name not in free)
    return list(dict.fromkeys(filter(None, (_sentence(name, there, here) for name in differing))))


def _sentence(name: str, there: dict[str, Any], here: dict[str, Any]) -> str | None:
    """An extension is known by its text, so its file may be renamed."""
    if found := re.fullmatch(r"((?:model\.)?components\.[^.]+)\.(file|sha256)", name):
        return f"the extension {there[f'{found[1]}.file']} has changed" if found[2] == "sha256" else None
    return _HASHES.get(name) or f"{name} is {json.dumps(there[name])} there and {json.dumps(here[name])} here"


def inputs(**identities: str | None) -> dict[str, Any]:
    """Return the identities that are known, as an entry of a result's settings."""
    return {"inputs": {role: identity for role, identity in identities.items() if identity}}


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_section = isinstance(value, dict) and not prefix.endswith(".settings.")  # A component's value counts whole.
        flat |= flatten(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat
