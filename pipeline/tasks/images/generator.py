"""Images from a DiT and the VAE's decoder."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dit.models.config import LATENT_CHANNELS, DiTConfig
from dit.models.dit import DiT
from dit.models.vae import VAE, Pending, vae_gflops
from dit.objectives.base import Request, Sampler
from dit.objectives.teaching.class_token import denoiser_of, latents_in, state_shape
from dit.randomness import RowRandom
from dit.weights.native import Description
from infra.background import prefetch
from infra.devices import cpu_cores
from infra.errors import UserError
from pipeline.identity.differences import inputs
from pipeline.identity.networks import PAPERS_VAES, vae_identity
from pipeline.self_check.inference import Decoder, ImageDenoiser, Probe
from pipeline.settings.sampling import SampleSettings
from pipeline.shards import images
from pipeline.shards.format import Example
from pipeline.tasks.base import Download, Export, Generator, Maker
from pipeline.tasks.images.decoders import choose_decoder, fetch_decoder, protocols_decoder, warn_if_foreign
from pipeline.tasks.images.guides import check_guide, guidance_of

_PNG_THREADS = 6
_TOKENS_AT_ONCE = {"cuda": 16384, "cpu": 2048}


class ImageGenerator(Generator):
    kind, noun, foreign = "samples", "images", ("text", ("temperature", "length"))

    def check(self, settings: SampleSettings) -> None:
        super().check(settings)
        classes, unseen, wanted = self.config.classes, self.description.latents.unseen_labels, settings.classes or ()
        if settings.guidance != 1:
            check_guide(settings, self.description, self.guide)
        if settings.guidance != 1 and settings.guide != "checkpoint" and classes in unseen:
            raise UserError(
                "Guidance needs the null class, which a label dropout of 0 never trains. Use a guidance of 1."
            )
        if max(wanted, default=0) >= classes:
            raise UserError(f"--classes has {max(wanted)}, but this model's labels run from 0 to {classes - 1}.")
        if untrained := set(wanted) & set(unseen):
            raise UserError(f"--classes has {min(untrained)}, but this model is trained on no image of that class.")

    def resolve(self, settings: SampleSettings) -> SampleSettings:
        is_papers = (
            settings.guidance and settings.guide == "null-class" and state_shape(self.config)[0] == LATENT_CHANNELS
        )
        channels = settings.guided_channels if is_papers else self.config.channels
        return settings.model_copy(update={"decoder": self.download(settings)[1], "guided_channels": channels})

    def departures(self, settings: SampleSettings) -> list[str]:
        if not (named := protocols_decoder(settings)):
            return super().departures(settings)
        is_kept = choose_decoder(settings, self.description.latents) == PAPERS_VAES[named]
        return super().departures(settings.model_copy(update={"decoder": named if is_kept else None}))

    def recorded(self, settings: SampleSettings) -> dict[str, Any]:
        own = settings.model_dump(
            mode="json", exclude={"step", "ema", "heads", "temperature", "length"}, warnings=False
        )
        return (
            own
            | super().recorded(settings)
            | {"size": self.config.image_size}
            | inputs(decoder=vae_identity(str(settings.decoder)), guide=self.guide.sha256 if self.guide else None)
        )

    def warn(self, settings: SampleSettings) -> None:
        warn_if_foreign(str(settings.decoder), self.description.latents)

    def bytes_needed(self, settings: SampleSettings, count: int) -> int:
        return self.config.image_size**2 * (2 * count + 3 * settings.count * settings.npz)

    def decoding_gflops(self) -> float:
        return vae_gflops("decoder", self.config.image_size)

    def exports(self, settings: SampleSettings) -> dict[str, Export]:
        return {images.PREVIEW: images.write_preview} | ({images.NPZ: images.write_npz} if settings.npz else {})

    def download(self, settings: SampleSettings) -> Download:
        if (own := self.description.latents.vae) in self.config.components:
            if settings.decoder not in (None, own, protocols_decoder(settings)):
                raise UserError(f"This model's latents are of the autoencoder `{own}`. Leave `decoder` out.")
            return str, own  # There is nothing to fetch.
        return fetch_decoder, choose_decoder(settings, self.description.latents)

    def batch(self, settings: SampleSettings, device_type: str) -> int:
        return max(1, _TOKENS_AT_ONCE[device_type] // self.config.patches)

    def probes(self, settings: SampleSettings, batch: int) -> tuple[Probe, ...]:
        rows = 2 * batch if settings.guidance != 1 and settings.guide == "null-class" else batch
        decoder = Decoder(batch, str(settings.decoder), self.config.image_size, self.config.components)
        return ImageDenoiser(rows, self.config, settings.steps), decoder

    def maker(self, model: DiT, sampler: Sampler, settings: SampleSettings, device: torch.device) -> Maker:
        config, space, denoiser = self.config, self.description.latents, denoiser_of(model)
        vae = VAE(
            str(settings.decoder), space.scale, device, model.execution, shift=space.shift, choices=config.components
        )
        guidance = guidance_of(settings, model, self.guide, device)

        def make(rows: Tensor) -> Iterator[Example]:
            labels = choose_labels(settings, self.description, rows)
            random = RowRandom.of(rows.to(device), "sample", settings.seed)
            request = Request(settings.steps, random, labels.to(device), guidance, time_shift=config.time_shift)
            state = sampler(denoiser, random.normal("start", state_shape(config)), request)
            return _examples(rows, labels, vae.decode(latents_in(state, config)))

        return make


def _examples(rows: Tensor, labels: Tensor, decoded: Pending) -> Iterator[Example]:
    payloads = prefetch(images.to_payload, decoded.result().numpy(), threads=min(cpu_cores(), _PNG_THREADS), depth=16)
    for index, label, payload in zip(rows.tolist(), labels.tolist(), payloads, strict=True):
        yield Example(f"{index:06d}", label, payload)


def choose_labels(settings: SampleSettings, description: Description, indices: Tensor) -> Tensor:
    assert isinstance(description.model, DiTConfig)
    trained = sorted(set(range(description.model.classes)) - set(description.latents.unseen_labels))
    classes = torch.tensor(
        settings.classes or trained or [description.model.classes]
    )  # it may know only the null class
    if settings.labels == "balanced":
        return classes[indices % len(classes)]
    return classes[RowRandom.of(indices, "sample", settings.seed).integers("label", len(classes))]
