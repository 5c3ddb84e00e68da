"""What folders of format 1 left unsaid. They knew their inputs by name and size, and are still held to those."""

from collections.abc import Iterable
from typing import Any

from dit.models.config import BLOCK_SWITCHES
from pipeline.identity.content import fingerprint
from pipeline.identity.networks import absolute_name

MARK = {"first_format": 1}
"""This marks the settings of latents, tokens or a run that were begun in format 1, whose behaviour they keep."""
_BEFORE_THEY_WERE_SETTINGS = {
    "model.objective": "ddpm",
    **{f"model.{switch}": False for switch in BLOCK_SWITCHES},
    "model.network": None,
    "model.block": None,
    "train.auxiliary_losses": [],
    "model.sprint": False,
    "model.class_token": False,
    "model.time_shift": 1.0,
    "train.teacher": None,
    "train.posthoc_ema": False,
    "train.times": "uniform",
    "train.direction_loss": False,
    "train.routing_share": 0.0,
    "initial_weights": None,
    "crops": False,
    "guide": "null-class",
    "ema_width": None,
    "guidance_interval": [0.0, 1.0],
}


def began_in_it(settings: dict[str, Any] | None) -> bool:
    return bool(settings) and MARK.items() <= (settings or {}).items()


def comparable(flat: dict[str, Any]) -> dict[str, Any]:
    """Stored settings as they would be written today."""
    typed = {name: absolute_name(flat[name]) for name in ("vae", "decoder") if flat.get(name)}
    return _BEFORE_THEY_WERE_SETTINGS | flat | typed


def kept_by_latents(stored: dict[str, Any] | None) -> dict[str, Any]:
    """A shard that is made later must be like the others: with their scale, and in format 1 with EXIF ignored."""
    if not stored:
        return {}
    scaled = {} if "shift" in stored else {"scale": stored["scale"], "shift": 0.0}  # Formats 1 and 2 only scaled.
    return scaled | (MARK | {"upright": False, "vae_as_typed": _vae_as_typed(stored)} if began_in_it(stored) else {})


def sizes_fingerprint(sizes: Iterable[int]) -> str:
    """A latent shard's `inputs`."""
    return fingerprint(list(sizes))


def latents_fingerprint(settings: dict[str, Any], shards: Iterable[Any]) -> str:
    """A run's `data.fingerprint`."""
    made_from = [(shard.inputs, shard.skipped) for shard in shards]
    return fingerprint(settings["source"]["file_names"], _vae_as_typed(settings), settings["scale"], made_from)


def _vae_as_typed(settings: dict[str, Any]) -> str:
    return settings.get("vae_as_typed") or settings["vae"]
