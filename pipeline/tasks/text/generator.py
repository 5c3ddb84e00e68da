"""Text from a LangDiT and its tokenizer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dit.models.langdit import LangDiT
from dit.objectives.base import Request, Sampler, find_sampler
from dit.randomness import RowRandom
from infra.errors import UserError
from pipeline.identity.differences import inputs
from pipeline.self_check.inference import Probe, TextDenoiser
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.text import TEXT_DEFAULTS, full_name
from pipeline.shards import texts
from pipeline.shards.format import Example, to_npy
from pipeline.tasks.base import Download, Export, Generator, Maker
from pipeline.text.tokenizer import identity_of, load_tokenizer

_TOKENS_AT_ONCE = {"cuda": 32768, "cpu": 2048}
_PROTOCOL_LENGTH = 1024
_BYTES_PER_TOKEN, _TAR_BYTES = 12, 4096
_RECORDED = {
    "ema_width",
    "protocol",
    "count",
    "steps",
    "temperature",
    "length",
    "decoder",
    "seed",
    "precision",
    "shard_size",
}


def fetch_tokenizer(name: str) -> None:
    load_tokenizer(full_name(name))


class TextGenerator(Generator):
    kind, noun, defaults = "texts", "texts", TEXT_DEFAULTS["sample"]
    foreign = ("images", ("guidance", "guide", "guidance_interval", "guided_channels", "labels", "classes", "npz"))

    def resolve(self, settings: SampleSettings) -> SampleSettings:
        chosen = {"decoder": self.download(settings)[1], "length": settings.length or self.config.length}
        return settings.model_copy(update=chosen)

    def departures(self, settings: SampleSettings) -> list[str]:
        own = {
            "length": (settings.length or self.config.length) != _PROTOCOL_LENGTH,
            "sampler": self.sampler(settings) is not find_sampler(self.config),
        }
        return super().departures(settings) + [name for name, differs in own.items() if differs and settings.protocol]

    def recorded(self, settings: SampleSettings) -> dict[str, Any]:
        own = settings.model_dump(mode="json", include=_RECORDED) | super().recorded(settings)
        return own | inputs(decoder=identity_of(str(settings.decoder)))

    def bytes_needed(self, settings: SampleSettings, count: int) -> int:
        return count * ((settings.length or self.config.length) * _BYTES_PER_TOKEN + _TAR_BYTES)

    def exports(self, settings: SampleSettings) -> dict[str, Export]:
        return {texts.PREVIEW: texts.write_preview}

    def download(self, settings: SampleSettings) -> Download:
        if settings.decoder:
            return load_tokenizer, full_name(settings.decoder)
        if not self.description.tokens:
            raise UserError("These weights do not say which tokenizer they were trained with. Give it as --decoder.")
        return load_tokenizer, self.description.tokens.tokenizer

    def batch(self, settings: SampleSettings, device_type: str) -> int:
        return max(1, _TOKENS_AT_ONCE[device_type] // (settings.length or self.config.length))

    def probes(self, settings: SampleSettings, batch: int) -> tuple[Probe, ...]:
        length = settings.length or self.config.length
        return (TextDenoiser(batch, self.config, settings.steps, length, settings.temperature),)

    def maker(self, model: LangDiT, sampler: Sampler, settings: SampleSettings, device: torch.device) -> Maker:
        tokenizer, trained = load_tokenizer(str(settings.decoder)), self.description.tokens
        known = trained and trained.fingerprint
        if tokenizer.vocabulary > self.config.vocabulary or known not in (None, tokenizer.fingerprint):
            raise UserError(
                f"{tokenizer.name} is not the tokenizer that this model was trained with. Give that as --decoder."
            )
        dtype = np.min_scalar_type(self.config.vocabulary - 1)

        def make(rows: Tensor) -> Iterator[Example]:
            random = RowRandom.of(rows.to(device), "sample", settings.seed)
            noise = random.normal("start", (settings.length or self.config.length, self.config.code_width))
            tokens = sampler(model, noise, Request(settings.steps, random, temperature=settings.temperature))
            ids = tokens.cpu().numpy().astype(dtype)
            made = zip(rows.tolist(), ids, tokenizer.decode(ids.tolist()), strict=True)
            return (Example(f"{index:06d}", None, to_npy(row), text) for index, row, text in made)

        return make
