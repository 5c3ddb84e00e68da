"""Latent shards. Each example is `KEY.moments.npy`, a float16 array of shape (view, moment, 4, I, I).

The views are the image and its horizontal flip. The moments are the posterior's mean and std, already scaled.
"""

import numpy as np

from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.weights.native import Latents
from pipeline.identity.content import fingerprint
from pipeline.shards.format import ShardManifest, to_npy
from pipeline.shards.reader import ShardReader

VIEWS, MOMENTS = 2, 2
_TAR_BYTES = 2048


def identity(shards: ShardManifest) -> str | None:
    """Hash the source images and encoding settings, not the bytes, so that shards can be rebuilt on other hardware."""
    settings, made_from = shards.settings, [(shard.content, shard.skipped) for shard in shards.shards]
    if not all(content for content, _ in made_from):
        return None  # format 1 recorded no content hashes
    how = [settings[name] for name in ("size", "scale", "upright", "inputs")]
    return fingerprint(settings["source"]["file_names"], settings["source"]["class_names"], how, made_from)


def described(shards: ShardManifest) -> Latents:
    return Latents(**{name: shards.settings.get(name) for name in ("vae", "encoder", "scale")})


def example_bytes(size: int, channels: int = LATENT_CHANNELS, stride: int = PIXELS_PER_LATENT) -> int:
    return VIEWS * MOMENTS * 2 * channels * (size // stride) ** 2 + _TAR_BYTES


def to_payload(moments: np.ndarray) -> bytes:
    return to_npy(np.ascontiguousarray(moments, dtype="<f2"))


def read_moments(reader: ShardReader, examples: np.ndarray, latent_shape: tuple[int, int, int]) -> np.ndarray:
    """Return (example, view, moment, 4, I, I). The .npy header is skipped, as parsing it costs more than the read."""
    moments = np.empty((len(examples), VIEWS, MOMENTS, *latent_shape), "<f2")
    raw, size = moments.data.cast("B"), moments[0].nbytes
    for row, payload in enumerate(reader.payloads(examples)):
        raw[row * size : (row + 1) * size] = memoryview(payload)[-size:]
    return moments
