"""Pretrained networks, known by their files. Nothing here downloads: of one that is not here yet, nothing is known."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dit.weights.hub import cached_folder
from dit.weights.native import DIFFUSERS_WEIGHTS, LATENT_SCALE, Latents
from infra.errors import UserError
from infra.storage.files import Location
from pipeline.identity.content import file_sha256, fingerprint, remembered, stamp_of

PAPERS_VAES = {"ema": "stabilityai/sd-vae-ft-ema", "mse": "stabilityai/sd-vae-ft-mse"}
PAPERS_ENCODER = "d3aeecfa2f2d63da"
"""The two share it, as only their decoders were fine-tuned."""
_TOKENIZER_TABLES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")


class KnownVAE(NamedTuple):
    identity: str
    encoder: str
    """VAEs that share this have the same latents, so each one's decoder fits the other's."""
    scale: float


def absolute_name(name: str) -> str:
    """A folder's, which then holds from anywhere. A Hub name stays as it is."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def find_vae(latents: Latents, near: Location) -> Latents:
    def is_it(name: str) -> bool:
        return (known := known_vae(name)) is not None and known.encoder == latents.encoder

    return latents.model_copy(update={"vae": _find_again(latents.vae, near, is_it)}) if latents.encoder else latents


def find_tokenizer(name: str, near: Location) -> str:
    """Whoever uses it checks its table of tokens."""
    return _find_again(name, near, lambda folder: bool(tokenizer_identity(folder)))


def _find_again(name: str, near: Location, is_it: Callable[[str], bool]) -> str:
    """A folder that has moved along with its project lies under the end of its old path, somewhere above `near`."""
    parts = Path(name).parts
    if not (Path(name).is_absolute() and isinstance(near, Path)) or is_it(name):
        return name
    places = (above.joinpath(*parts[at:]) for above in near.resolve().parents for at in range(1, len(parts)))
    return next((str(place) for place in places if place.is_dir() and is_it(str(place))), name)


def known_vae(name: str) -> KnownVAE | None:
    if not (folder := cached_folder(name, "config.json", DIFFUSERS_WEIGHTS)):
        return None
    weights, config = folder / DIFFUSERS_WEIGHTS, _config(folder / "config.json")
    encoder = remembered(fingerprint("encoder", stamp_of(weights)), lambda: _encoder_of(weights))
    return KnownVAE(fingerprint(file_sha256(weights), config), encoder, config.get("scaling_factor", LATENT_SCALE))


def vae_identity(name: str) -> str | None:
    return known.identity if (known := known_vae(name)) else None


def tokenizer_identity(name: str) -> str | None:
    """Its table of tokens is not enough: the merges and the normalizer decide too."""
    for table in ("tokenizer.json", *_TOKENIZER_TABLES):
        if folder := cached_folder(name, table):
            names = [table] if table == "tokenizer.json" else _TOKENIZER_TABLES
            files = (folder / each for each in (*names, "tokenizer_config.json"))
            return fingerprint([file_sha256(file) for file in files if file.is_file()])
    return None


def config_identity(folder: Path) -> str:
    return fingerprint(_config(folder / "config.json"))


def _config(file: Path) -> dict:
    """Without the notes on who saved it."""
    try:
        stored = json.loads(file.read_bytes()).items()
    except (ValueError, AttributeError):
        raise UserError(f"{file} is damaged. Copy it again.") from None
    return {name: value for name, value in stored if not name.startswith("_") and not name.endswith("_version")}


def _encoder_of(weights: Path) -> str:
    """In fp16 and without the tensors' names, so that it survives being saved again by another diffusers."""
    from dit.weights.loading import read_tensors

    tensors = (x for name, x in read_tensors(weights)[0].items() if name.startswith(("encoder.", "quant_conv.")))
    return fingerprint(sorted(hashlib.sha256(x.half().numpy().tobytes()).hexdigest() for x in tensors))
