"""An autoencoder supplies two frozen networks and the shape of their latents. `vae.VAE` runs them."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from dit.components import Choice, Component, create, find
from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.settings import Settings
from dit.weights.latent_spaces import DC, FLUX_2, likely_space, read_config, vae_folder
from dit.weights.native import ByChannel

_STABLE_DIFFUSIONS_BLOCKS = {
    f"{attention}{kind}Block2D" for attention in ("", "Attn") for kind in ("DownEncoder", "UpDecoder")
}


class Autoencoder(Component):
    kind = "autoencoder"
    channels: int = LATENT_CHANNELS
    stride: int = PIXELS_PER_LATENT
    scale: ByChannel = 1.0
    shift: ByChannel = 0.0
    """The network is trained on (latents - shift) * scale, which should have a standard deviation near 1."""
    has_known_blocks = False
    """Whether its layers are those of Stable Diffusion's VAE, for which `vae_blocks` has faster forms."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def networks(self) -> tuple[nn.Module, nn.Module]:
        """Return the encoder and the decoder, whose images are (batch, 3, H, W) from -1 to 1.

        The encoder gives the latents, or their mean and log variance as twice as many channels.
        """
        raise NotImplementedError


class DiffusersAutoencoder(Autoencoder):
    class Settings(Settings):
        weights: str

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.channels, self.stride, self.scale, self.shift = likely_space(settings.weights)

    def networks(self) -> tuple[nn.Module, nn.Module]:
        import diffusers  # It takes seconds, so only a stage with work to do pays for it.

        folder = vae_folder(self.settings.weights)
        self.channels, self.stride, self.scale, self.shift = likely_space(str(folder))
        kind = read_config(folder)["_class_name"]
        network = getattr(diffusers, kind).from_pretrained(folder, low_cpu_mem_usage=False)
        if kind == DC:
            return network.encoder, network.decoder
        blocks = {*network.config.down_block_types, *network.config.up_block_types}
        self.has_known_blocks = blocks <= _STABLE_DIFFUSIONS_BLOCKS and network.config.act_fn in ("silu", "swish")
        fold, unfold = (nn.PixelUnshuffle(2), nn.PixelShuffle(2)) if kind == FLUX_2 else (None, None)
        encoder = (network.encoder, network.quant_conv, fold)
        decoder = (unfold, network.post_quant_conv, network.decoder)
        return nn.Sequential(*filter(None, encoder)), nn.Sequential(*filter(None, decoder))


def autoencoder_of(name: str, choices: Mapping[str, Choice]) -> Autoencoder:
    """A name that is no extension's is that of a folder, or of a model on the Hub."""
    if name in choices:
        return create(find(Autoencoder, name, choices), choices)
    return DiffusersAutoencoder(DiffusersAutoencoder.Settings(weights=name))
