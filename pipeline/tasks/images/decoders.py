"""Which VAE decodes a model's latents. Any other than one with the encoder that made them gives noise."""

from pathlib import Path

from dit.weights.latent_spaces import vae_folder
from dit.weights.native import Latents
from infra.errors import UserError
from infra.telemetry.terminal import say
from pipeline.identity.networks import PAPERS_ENCODER, PAPERS_VAES, absolute_name, known_vae
from pipeline.settings.protocols import PROTOCOLS
from pipeline.settings.sampling import SampleSettings


def choose_decoder(settings: SampleSettings, latents: Latents) -> str:
    """`ema` and `mse` are the paper's decoders. A protocol names one, but other latents get their own VAE."""
    if settings.decoder not in PAPERS_VAES:
        return absolute_name(settings.decoder) if settings.decoder else own_vae(latents)
    if (encoder := _encoder_of(latents)) == PAPERS_ENCODER:
        return PAPERS_VAES[settings.decoder]
    if settings.decoder == protocols_decoder(settings):
        return own_vae(latents)
    if encoder:
        raise UserError(
            f"The decoder `{settings.decoder}` is for Stable Diffusion's latents, but this model's are of "
            f"{latents.vae}. Leave `decoder` out to use that."
        )
    return PAPERS_VAES[settings.decoder]


def protocols_decoder(settings: SampleSettings) -> str | None:
    return PROTOCOLS[settings.protocol].get("decoder") if settings.protocol else None


def own_vae(latents: Latents) -> str:
    if (known := known_vae(latents.vae)) and latents.encoder not in (None, known.encoder):
        raise UserError(
            f"{latents.vae} is no longer the VAE that this model was trained with: its encoder has changed. "
            "Restore it. `dit sample` also takes a copy of the old one as --decoder."
        )
    return absolute_name(latents.vae)


def warn_if_foreign(decoder: str, latents: Latents) -> None:
    known, encoder = known_vae(decoder), _encoder_of(latents)
    if known and encoder not in (None, known.encoder):
        say(f"Warning: {decoder} has another encoder than {latents.vae}, whose latents this model was trained on.")


def fetch_decoder(name: str) -> None:
    if Path(name).is_absolute() and not Path(name).exists():
        raise UserError(f"The VAE {name} does not exist here. Copy it there, or give its place as --decoder.")
    vae_folder(PAPERS_VAES.get(name, name))


def _encoder_of(latents: Latents) -> str | None:
    if latents.encoder or latents.vae in PAPERS_VAES.values():
        return latents.encoder or PAPERS_ENCODER
    return known.encoder if (known := known_vae(latents.vae)) else None
