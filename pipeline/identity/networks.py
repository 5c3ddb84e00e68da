"""Identify pretrained networks by their files. Nothing here downloads, so an uncached network's identity is None."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dit.weights import teachers
from dit.weights.hub import cached_folder
from dit.weights.latent_spaces import LatentSpace, cached_vae, latent_space
from dit.weights.native import DIFFUSERS_WEIGHTS, Latents
from infra.errors import UserError
from infra.storage.files import Location
from pipeline.identity.content import file_sha256, fingerprint, remembered, stamp_of

PAPERS_VAES = {"ema": "stabilityai/sd-vae-ft-ema", "mse": "stabilityai/sd-vae-ft-mse"}
PAPERS_ENCODER = "d3aeecfa2f2d63da"
"""The hash of the encoder that both VAEs share. Only their decoders were fine-tuned."""
_TOKENIZER_TABLES = ("vocab.json", "merges.txt", "vocab.txt", "tokenizer.model", "spiece.model")


class KnownVAE(NamedTuple):
    identity: str
    encoder: str
    """A hash of the encoder. VAEs with the same encoder have the same latents, so their decoders are compatible."""
    space: LatentSpace


def absolute_name(name: str) -> str:
    """Make a folder's path absolute, so that it works from any directory. A Hub name is returned unchanged."""
    folder = Path(name).expanduser()
    return str(folder.resolve()) if folder.is_dir() else name


def find_vae(latents: Latents, near: Location) -> Latents:
    def is_it(name: str) -> bool:
        return (known := known_vae(name)) is not None and known.encoder == latents.encoder

    return latents.model_copy(update={"vae": _find_again(latents.vae, near, is_it)}) if latents.encoder else latents


def find_tokenizer(name: str, near: Location) -> str:
    """Find a tokenizer whose folder may have moved. The caller must check that the vocabulary is the right one."""
    return _find_again(name, near, lambda folder: bool(tokenizer_identity(folder)))


def _find_again(name: str, near: Location, is_it: Callable[[str], bool]) -> str:
    """Find a folder that moved with its project, by trying each suffix of its old path under each parent of `near`."""
    parts = Path(name).parts
    if not (Path(name).is_absolute() and isinstance(near, Path)) or is_it(name):
        return name
    places = (above.joinpath(*parts[at:]) for above in near.resolve().parents for at in range(1, len(parts)))
    return next((str(place) for place in places if place.is_dir() and is_it(str(place))), name)


def known_vae(name: str) -> KnownVAE | None:
    if not (folder := cached_vae(name)):
        return None
    weights, config = folder / DIFFUSERS_WEIGHTS, _config(folder / "config.json")
    encoder = remembered(fingerprint("encoder", stamp_of(weights)), lambda: _encoder_of(weights))
    return KnownVAE(fingerprint(file_sha256(weights), config), encoder, latent_space(folder))


def vae_identity(name: str) -> str | None:
    return known.identity if (known := known_vae(name)) else None


def teacher_identity(name: str) -> str | None:
    folder = cached_folder(name, "config.json", teachers.WEIGHTS_FILE)
    return fingerprint(file_sha256(folder / teachers.WEIGHTS_FILE), config_identity(folder)) if folder else None


def tokenizer_identity(name: str) -> str | None:
    """Hash the tokenizer's files. The vocabulary is not enough, as the merges and the normalizer also affect tokens."""
    for table in ("tokenizer.json", *_TOKENIZER_TABLES):
        if folder := cached_folder(name, table):
            names = [table] if table == "tokenizer.json" else _TOKENIZER_TABLES
            files = (folder / each for each in (*names, "tokenizer_config.json"))
            return fingerprint([file_sha256(file) for file in files if file.is_file()])
    return None


def config_identity(folder: Path) -> str:
    return fingerprint(_config(folder / "config.json"))


def _config(file: Path) -> dict:
    """Read a config without the keys that only record where and by which library version it was saved."""
    try:
        stored = json.loads(file.read_bytes()).items()
    except (ValueError, AttributeError):
        raise UserError(f"{file} is damaged. Copy it again.") from None
    return {name: value for name, value in stored if not name.startswith("_") and not name.endswith("_version")}


def _encoder_of(weights: Path) -> str:
    """Hash the encoder's tensors in fp16 and without names, so that re-saving with another diffusers keeps the hash."""
    from dit.weights.loading import read_tensors

    tensors = (x for name, x in read_tensors(weights)[0].items() if name.startswith(("encoder.", "quant_conv.")))
    return fingerprint(sorted(hashlib.sha256(x.half().numpy().tobytes()).hexdigest() for x in tensors))
