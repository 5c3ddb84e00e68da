"""Latent shards. Each example is `KEY.moments.npy`, a float16 array of shape (view, moment, channel, I, I).

The views are the image and its horizontal flip. The moments are the posterior's mean and std, already normalised.
For a teacher, `KEY.crop.npy` may hold the pixels of the first view, as uint8 (H, W, 3).
"""

from collections.abc import Iterable

import numpy as np

from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.weights.native import Latents
from infra.storage.files import Location
from pipeline.identity.content import fingerprint
from pipeline.shards.format import ShardManifest, to_npy
from pipeline.shards.reader import ShardReader

VIEWS, MOMENTS = 2, 2
_TAR_BYTES = 2048
_MEASURED_EXAMPLES = 256


def identity(shards: ShardManifest) -> str | None:
    """Hash the source images and encoding settings, not the bytes, so that shards can be rebuilt on other hardware."""
    settings, made_from = shards.settings, [(shard.content, shard.skipped) for shard in shards.shards]
    if not all(content for content, _ in made_from):
        return None  # format 1 recorded no content hashes
    how = [settings[name] for name in ("size", "scale", "upright", "inputs")]
    how += [settings["shift"]] if settings.get("shift") else []
    return fingerprint(settings["source"]["file_names"], settings["source"]["class_names"], how, made_from)


def described(shards: ShardManifest) -> Latents:
    return Latents(**{name: x for name, x in shards.settings.items() if name in ("vae", "encoder", "scale", "shift")})


def shape_of(shards: ShardManifest) -> tuple[int, int]:
    """Return the channels and the stride. Older shards record them only for an extension's autoencoder."""
    return shards.settings.get("channels", LATENT_CHANNELS), shards.settings.get("stride", PIXELS_PER_LATENT)


def example_bytes(size: int, channels: int, stride: int, *, crops: bool) -> int:
    return VIEWS * MOMENTS * 2 * channels * (size // stride) ** 2 + crops * 3 * size**2 + _TAR_BYTES


def to_payload(moments: np.ndarray) -> bytes:
    return to_npy(np.ascontiguousarray(moments, dtype="<f2"))


def read_moments(reader: ShardReader, examples: np.ndarray, latent_shape: tuple[int, int, int]) -> np.ndarray:
    return _filled(np.empty((len(examples), VIEWS, MOMENTS, *latent_shape), "<f2"), reader.payloads(examples))


def root_mean_square(folder: Location, shards: ShardManifest) -> float:
    """Estimate it for the latents that training draws, from examples that are spread over the shards."""
    (channels, stride), reader = shape_of(shards), ShardReader(folder, shards)
    examples, side = np.arange(0, len(reader), -(-len(reader) // _MEASURED_EXAMPLES)), shards.settings["size"] // stride
    return float(
        np.sqrt(np.square(read_moments(reader, examples, (channels, side, side)), dtype=np.float32).sum(2).mean())
    )


def read_crops(reader: ShardReader, examples: np.ndarray, size: int) -> np.ndarray:
    return _filled(np.empty((len(examples), size, size, 3), np.uint8), reader.payloads(examples, "crop_"))


def _filled(rows: np.ndarray, payloads: Iterable[bytes]) -> np.ndarray:
    """The .npy header is skipped, as parsing it costs more than the read."""
    raw, size = rows.data.cast("B"), rows[0].nbytes
    for row, payload in enumerate(payloads):
        raw[row * size : (row + 1) * size] = memoryview(payload)[-size:]
    return rows
