"""The shape and normalisation of the latents of diffusers' autoencoders, read from their files without loading them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from dit.errors import WeightsError
from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.weights.hub import cached_folder, pretrained_folder
from dit.weights.native import DIFFUSERS_WEIGHTS, LATENT_SCALE, ByChannel

KL, FLUX_2, DC = CLASSES = ("AutoencoderKL", "AutoencoderKLFlux2", "AutoencoderDC")
_IN_A_PIPELINE = f"vae/{DIFFUSERS_WEIGHTS}"


class LatentSpace(NamedTuple):
    """The network is trained on (z - shift) * scale. The defaults are Stable Diffusion's."""

    channels: int = LATENT_CHANNELS
    stride: int = PIXELS_PER_LATENT
    scale: ByChannel = LATENT_SCALE
    shift: ByChannel = 0.0


_PUBLISHED = {f"REPA-E/{name}-hf": LatentSpace(32, 16) for name in ("e2e-invae", "e2e-vavae", "vavae")}


def vae_folder(name: str) -> Path:
    """`name` is an autoencoder, or a pipeline that has one, as a folder or on the Hub."""
    return cached_vae(name) or pretrained_folder(name, DIFFUSERS_WEIGHTS, _IN_A_PIPELINE)


def cached_vae(name: str) -> Path | None:
    if pipeline := cached_folder(name, _IN_A_PIPELINE, "vae/config.json"):
        return pipeline / "vae"
    return cached_folder(name, "config.json", DIFFUSERS_WEIGHTS)


def likely_space(name: str) -> LatentSpace:
    """It downloads nothing. Until the files are here it is a guess, which serves only to plan the work."""
    return latent_space(folder) if (folder := cached_vae(name)) else _PUBLISHED.get(name, LatentSpace())


def is_known_space(name: str) -> bool:
    return name in _PUBLISHED or bool(cached_vae(name))


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = {"_class_name": KL} | json.loads((folder / "config.json").read_bytes())
    except (ValueError, TypeError):
        raise WeightsError(f"{folder / 'config.json'} is damaged. Copy it again.") from None
    if config["_class_name"] not in CLASSES:
        raise WeightsError(
            f"{folder} holds diffusers' {config['_class_name']}, and not one of {', '.join(CLASSES)}. "
            "An extension can add another autoencoder."
        )
    return config


def latent_space(folder: Path) -> LatentSpace:
    config = read_config(folder)
    kind, channels = config["_class_name"], config.get("latent_channels", LATENT_CHANNELS)
    stride = 2 ** (len(config["encoder_block_out_channels" if kind == DC else "block_out_channels"]) - 1)
    if kind == FLUX_2:
        # Its pipeline folds each 2 x 2 cell into channels, and then applies a batch norm that `encode` leaves out.
        with safe_open(folder / DIFFUSERS_WEIGHTS, "pt") as weights:
            mean, variance = (weights.get_tensor(f"bn.running_{name}").double() for name in ("mean", "var"))
        scale = (variance + config["batch_norm_eps"]).rsqrt()
        return LatentSpace(4 * channels, 2 * stride, tuple(scale.tolist()), tuple(mean.tolist()))
    if config.get("latents_mean") and config.get("latents_std"):
        mean, std = (_by_channel(config[f"latents_{name}"], channels, folder) for name in ("mean", "std"))
        return LatentSpace(channels, stride, tuple(1 / each for each in std), mean)
    scale = config.get("scaling_factor", 1.0 if kind == DC else LATENT_SCALE)
    return LatentSpace(channels, stride, scale, config.get("shift_factor") or 0.0)


def _by_channel(values: list, channels: int, folder: Path) -> tuple[float, ...]:
    if len(values) != channels:
        raise WeightsError(f"{folder / 'config.json'} has statistics for {len(values)} of its {channels} channels.")
    return tuple(values)
