"""Images from a DiT and the VAE's decoder."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from dit.models.config import LATENT_CHANNELS, SAMPLERS, DiTConfig
from dit.models.dit import DiT
from dit.models.vae import VAE, Pending
from dit.objectives.generate_latents import generate_latents
from dit.objectives.guidance import Guidance
from dit.randomness import RowRandom
from dit.weights.native import Description
from infra.background import prefetch
from infra.devices import cpu_cores
from pipeline.identity.differences import inputs
from pipeline.identity.networks import PAPERS_VAES, vae_identity
from pipeline.planning.costs import sample_bytes
from pipeline.sampling.decoders import choose_decoder, fetch_decoder, protocols_decoder, warn_if_foreign
from pipeline.sampling.medium import Export, Maker, Medium
from pipeline.self_check.inference import Decoder, ImageDenoiser, Probe
from pipeline.settings.sampling import SampleSettings
from pipeline.shards import images
from pipeline.shards.format import Example

_PNG_THREADS = 6
_TOKENS_AT_ONCE = {"cuda": 16384, "cpu": 2048}


class Images(Medium):
    kind, noun = "samples", "images"

    @property
    def _config(self) -> DiTConfig:
        assert isinstance(self.description.model, DiTConfig)
        return self.description.model

    def resolve(self, settings: SampleSettings) -> SampleSettings:
        latents = self.description.latents
        settings.check_for_images(self._config, latents.unseen_labels)
        chosen = {
            "decoder": choose_decoder(settings, latents),
            "sampler": settings.sampler or SAMPLERS[self._config.objective][0],
            "guided_channels": settings.guided_channels if settings.guidance else LATENT_CHANNELS,
        }
        return settings.model_copy(update=chosen)

    def departures(self, settings: SampleSettings) -> list[str]:
        if not (named := protocols_decoder(settings)):
            return super().departures(settings)
        is_kept = choose_decoder(settings, self.description.latents) == PAPERS_VAES[named]
        return super().departures(settings.model_copy(update={"decoder": named if is_kept else None}))

    def recorded(self, settings: SampleSettings) -> dict[str, Any]:
        own = settings.model_dump(mode="json", exclude={"step", "ema", "heads", "temperature", "length"})
        return own | {"size": self._config.image_size} | inputs(decoder=vae_identity(str(settings.decoder)))

    def warn(self, settings: SampleSettings) -> None:
        warn_if_foreign(str(settings.decoder), self.description.latents)

    def bytes_needed(self, settings: SampleSettings, count: int) -> int:
        return sample_bytes(self._config, count, settings.count * settings.npz)

    def exports(self, settings: SampleSettings) -> dict[str, Export]:
        return {images.PREVIEW: images.write_preview} | ({images.NPZ: images.write_npz} if settings.npz else {})

    def download(self, settings: SampleSettings) -> tuple[Any, str]:
        return fetch_decoder, choose_decoder(settings, self.description.latents)

    def batch(self, settings: SampleSettings, device_type: str) -> int:
        return max(1, _TOKENS_AT_ONCE[device_type] // self._config.patches)

    def probes(self, settings: SampleSettings, batch: int) -> tuple[Probe, ...]:
        rows = batch if settings.guidance == 1 else 2 * batch
        decoder = Decoder(batch, str(settings.decoder), self._config.image_size)
        return ImageDenoiser(rows, self._config, settings.steps), decoder

    def maker(self, model: DiT, settings: SampleSettings, device: torch.device) -> Maker:
        scale, mixed = self.description.latents.scale, settings.precision != "fp32"
        vae = VAE(str(settings.decoder), scale, device, mixed=mixed, tuning=model.tuning)
        guidance = Guidance(
            settings.guidance, settings.guided_channels, self._config.classes, settings.guidance_interval
        )

        def make(rows: Tensor) -> Iterator[Example]:
            assert settings.sampler
            labels = choose_labels(settings, self.description, rows)
            random = RowRandom.of(rows.to(device), "sample", settings.seed)
            latents = generate_latents(model, labels.to(device), random, settings.sampler, settings.steps, guidance)
            return _examples(rows, labels, vae.decode(latents))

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
