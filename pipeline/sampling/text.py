"""Text from a LangDiT and its tokenizer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dit.models.langdit import LangDiT
from dit.models.langdit_config import LangDiTConfig
from dit.objectives.generate_text import generate_text
from dit.randomness import RowRandom
from infra.errors import UserError
from pipeline.identity.differences import inputs
from pipeline.planning.costs import sample_bytes
from pipeline.sampling.medium import Export, Maker, Medium
from pipeline.self_check.inference import Probe, TextDenoiser
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.text import full_name
from pipeline.shards import texts
from pipeline.shards.format import Example, to_npy
from pipeline.text.tokenizer import identity_of, load_tokenizer

_TOKENS_AT_ONCE = {"cuda": 32768, "cpu": 2048}
_PROTOCOL_LENGTH = 1024
_RECORDED = {"protocol", "count", "steps", "temperature", "length", "decoder", "seed", "precision", "shard_size"}


def fetch_tokenizer(name: str) -> None:
    load_tokenizer(full_name(name))


class Text(Medium):
    kind, noun = "texts", "texts"

    @property
    def _config(self) -> LangDiTConfig:
        assert isinstance(self.description.model, LangDiTConfig)
        return self.description.model

    def resolve(self, settings: SampleSettings) -> SampleSettings:
        settings.check_for_text(self._config.formulation)
        chosen = {"decoder": self.download(settings)[1], "length": settings.length or self._config.length}
        return settings.model_copy(update=chosen)

    def departures(self, settings: SampleSettings) -> list[str]:
        own = {
            "length": (settings.length or self._config.length) != _PROTOCOL_LENGTH,
            "sampler": (self._config.formulation, self._sampler(settings)) == ("plaid", "euler"),
        }
        return super().departures(settings) + [name for name, differs in own.items() if differs and settings.protocol]

    def recorded(self, settings: SampleSettings) -> dict[str, Any]:
        own = settings.model_dump(mode="json", include=_RECORDED) | {"sampler": self._sampler(settings)}
        return own | inputs(decoder=identity_of(str(settings.decoder)))

    def bytes_needed(self, settings: SampleSettings, count: int) -> int:
        return sample_bytes(self._config, count, 0)

    def exports(self, settings: SampleSettings) -> dict[str, Export]:
        return {texts.PREVIEW: texts.write_preview}

    def download(self, settings: SampleSettings) -> tuple[Any, str]:
        if settings.decoder:
            return load_tokenizer, full_name(settings.decoder)
        if not self.description.tokens:
            raise UserError("These weights do not say which tokenizer they were trained with. Give it as --decoder.")
        return load_tokenizer, self.description.tokens.tokenizer

    def batch(self, settings: SampleSettings, device_type: str) -> int:
        return max(1, _TOKENS_AT_ONCE[device_type] // (settings.length or self._config.length))

    def probes(self, settings: SampleSettings, batch: int) -> tuple[Probe, ...]:
        length = settings.length or self._config.length
        return (TextDenoiser(batch, self._config, settings.steps, length, settings.temperature),)

    def maker(self, model: LangDiT, settings: SampleSettings, device: torch.device) -> Maker:
        tokenizer, trained = load_tokenizer(str(settings.decoder)), self.description.tokens
        known = trained and trained.fingerprint
        if tokenizer.vocabulary > self._config.vocabulary or known not in (None, tokenizer.fingerprint):
            raise UserError(
                f"{tokenizer.name} is not the tokenizer that this model was trained with. Give that as --decoder."
            )
        dtype = np.min_scalar_type(self._config.vocabulary - 1)

        def make(rows: Tensor) -> Iterator[Example]:
            tokens = generate_text(
                model,
                RowRandom.of(rows.to(device), "sample", settings.seed),
                settings.length or self._config.length,
                settings.steps,
                settings.temperature,
                ancestral=self._sampler(settings) == "ancestral",
            )
            ids = tokens.cpu().numpy().astype(dtype)
            made = zip(rows.tolist(), ids, tokenizer.decode(ids.tolist()), strict=True)
            return (Example(f"{index:06d}", None, to_npy(row), text) for index, row, text in made)

        return make

    def _sampler(self, settings: SampleSettings) -> str:
        return "ancestral" if self._config.formulation == "plaid" and settings.sampler in (None, "ddpm") else "euler"
