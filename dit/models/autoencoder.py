"""An autoencoder supplies two frozen networks and the shape of their latents. `vae.VAE` runs them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from dit.components import Choice, Component, create, find
from dit.errors import WeightsError
from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.settings import Settings
from dit.weights.hub import pretrained_folder
from dit.weights.native import DIFFUSERS_WEIGHTS


class Autoencoder(Component):
    kind = "autoencoder"
    channels: ClassVar[int] = LATENT_CHANNELS
    stride: ClassVar[int] = PIXELS_PER_LATENT
    scale: ClassVar[float] = 1.0
    """Latents are multiplied by this, which should give them a standard deviation near 1."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def networks(self) -> tuple[nn.Module, nn.Module]:
        """Return the encoder and the decoder, whose images are (batch, 3, H, W) from -1 to 1.

        The encoder gives the latents, or their mean and log variance as twice as many channels.
        """
        raise NotImplementedError


class AutoencoderKL(Autoencoder):
    class Settings(Settings):
        weights: str

    def networks(self) -> tuple[nn.Module, nn.Module]:
        import diffusers  # It takes seconds, so only a stage with work to do pays for it.

        name = self.settings.weights
        network = diffusers.AutoencoderKL.from_pretrained(vae_folder(name), low_cpu_mem_usage=False)
        stride = 2 ** (len(network.config.block_out_channels) - 1)
        if (network.config.latent_channels, stride) != (self.channels, self.stride):
            raise WeightsError(f"{name} is not a Stable Diffusion VAE: those give 4 channels at 1/8 of the size.")
        encoder = nn.Sequential(network.encoder, network.quant_conv)
        return encoder, nn.Sequential(network.post_quant_conv, network.decoder)


def autoencoder_of(name: str, choices: Mapping[str, Choice]) -> Autoencoder:
    """A name that is no extension's is that of a folder, or of a model on the Hub."""
    if name in choices:
        return create(find(Autoencoder, name, choices), choices)
    return AutoencoderKL(AutoencoderKL.Settings(weights=name))


def vae_folder(name: str) -> Path:
    return pretrained_folder(name, DIFFUSERS_WEIGHTS)
