"""A LangDiT on token shards."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dit.models.langdit import LangDiT
from dit.models.langdit_config import LangDiTConfig
from dit.models.schedules import GumbelSchedule
from dit.objectives.langflow.loss import LangFlowLoss
from dit.objectives.plaid.loss import MOMENTS, PlaidLoss
from dit.objectives.text import TextBatch
from dit.randomness import RowRandom
from dit.weights.native import Description, Tokens
from infra.engine.optimizer import ParameterGroup
from infra.errors import UserError
from infra.launch.rank import Rank
from infra.storage.files import Location
from pipeline.identity.differences import inputs
from pipeline.settings.recipe import Recipe
from pipeline.settings.text import LangDiTSettings
from pipeline.settings.training import TrainSettings
from pipeline.shards.format import ShardManifest
from pipeline.shards.tokens import Sequences
from pipeline.text.tokenizer import check_tokenizer
from pipeline.training.batches import Order, prefetch_to_device
from pipeline.training.subject import Course, Subject

_PLAID_RATE_FACTOR = 1e-2 / 3e-4


@dataclass(frozen=True)
class Text(Subject):
    config: LangDiTConfig
    langdit: LangDiTSettings

    @classmethod
    def read(cls, data: Location, recipe: Recipe) -> Self:
        wanted = recipe.tokenize.tokenizer
        if not data.exists():
            raise UserError(f"{data} does not exist. Make it with `dit tokenize SOURCE {data} --tokenizer {wanted}`.")
        shards = ShardManifest.read(data, "tokens")
        check_tokenizer(wanted, data, shards.settings)
        langdit = recipe.langdit
        if recipe.train.init_from and "shortcut_warmup" not in langdit.model_fields_set:  # a trained model relies on it
            langdit = langdit.model_copy(update={"shortcut_warmup": 0})
        subject = cls(data, shards, langdit.config(shards.settings["vocabulary"]), langdit)
        if subject.config.formulation == "plaid" and recipe.train.global_batch < 2:
            raise UserError("Plaid needs a global batch of at least 2: one row for each of its two terms.")
        if subject._tokens(validation=False) < subject.config.length:
            raise UserError(
                f"{data} has {subject._tokens(validation=False):,} tokens to train on, fewer than one sequence of "
                f"{subject.config.length:,}. Use more text, or a lower --langdit.length."
            )
        return subject

    @property
    def unit(self) -> tuple[str, int]:
        return "tokens", self.config.length

    @property
    def summary(self) -> str:
        lacking = self._tokens(validation=True) < self.config.length
        return (
            f"{self._tokens(validation=False):,} tokens" + " (with too few set aside for a validation loss)" * lacking
        )

    def recorded(self) -> dict[str, Any]:
        shards = self.shards
        data = {
            "location": str(self.data.resolve()),
            "tokenizer": shards.settings["tokenizer"],
            "documents": sum(shard.documents or 0 for shard in shards.shards),
            "fingerprint": shards.identity,
        }
        return {"objective": self.langdit.objective(), "data": data} | inputs(data=shards.identity)

    def describe(self, settings: TrainSettings) -> Description:
        made = self.shards.settings
        tokens = Tokens(tokenizer=made["tokenizer"], fingerprint=made["fingerprint"], packing=self.langdit.packing)
        return Description(model=self.config, kind="ema", tokens=tokens)

    def prepare(self, model: LangDiT, *, fresh: bool) -> None:
        if fresh and self.langdit.gumbel_start and isinstance(model.schedule, GumbelSchedule):
            model.schedule = GumbelSchedule(*self.langdit.gumbel_start)

    def open(self, settings: TrainSettings, rank: Rank) -> Course:
        langdit, total = self.langdit, settings.global_batch
        training, common = self._sequences(validation=False), (langdit.shortcut_warmup, langdit.self_conditioning_every)

        def blank(rows: int) -> TextBatch:
            return _to(rank, TextBatch.of(torch.zeros(rows, self.config.length, dtype=torch.int64), 0, 0, total))

        course = Course(
            training.reader,
            partial(text_batches, training, langdit.packing == "wrapped", settings, rank),
            blank,
            LangFlowLoss(total, *common),
            self._apart(),
            validation=self._validation(settings, rank),
            validated_term="cross_entropy",
        )
        if self.config.formulation == "langflow":
            return course
        loss = PlaidLoss(total, torch.zeros(len(MOMENTS) + 1, dtype=torch.float64, device=rank.device), *common)

        def observe(numbers: dict[str, Tensor]) -> None:
            moments = torch.stack([numbers[name] for name in MOMENTS])
            dist.all_reduce(moments)
            loss.observe(moments / rank.count, numbers["applied"])

        return replace(course, loss=loss, state={"moments": loss.moments}, observe=observe, validated_term="loss")

    def _apart(self) -> dict[str, ParameterGroup]:
        langdit, plaid = self.langdit, self.config.formulation == "plaid"
        factor = langdit.schedule_rate_factor or (_PLAID_RATE_FACTOR if plaid else 1)
        endpoint = ParameterGroup(factor, langdit.endpoint_decay)
        special = {"schedule.low": endpoint, "schedule.high": endpoint}
        special["schedule.scale"] = ParameterGroup(factor, minimum=langdit.least_gumbel_scale)
        with torch.device("meta"):
            return {name: special.get(name, ParameterGroup(factor)) for name in LangDiT(self.config).float32_names()}

    def _validation(self, settings: TrainSettings, rank: Rank) -> list[TextBatch]:
        """The same windows and noise every time, for every seed."""
        if self._tokens(validation=True) < self.config.length:
            return []
        sequences, total = self._sequences(validation=True), settings.global_batch
        rows = total // rank.count
        offsets = sequences.spread(settings.validation_batches * total).reshape(total, -1).T
        mine = (torch.from_numpy(sequences.at(batch[rank.index * rows :][:rows])) for batch in offsets)
        return [_to(rank, TextBatch.of(x, rank.index * rows, n, total, "validation")) for n, x in enumerate(mine)]

    def _sequences(self, *, validation: bool) -> Sequences:
        return Sequences(self.data, self.shards, self.config.length, self.langdit.packing, validation=validation)

    def _tokens(self, *, validation: bool) -> int:
        """Wrapped blocks drop each document's BOS."""
        wrapped = self.langdit.packing == "wrapped"
        return sum((each.tokens or 0) - wrapped * (each.documents or 0) for each in self.shards.split(validation))


def _to(rank: Rank, batch: TextBatch) -> TextBatch:
    return TextBatch(*(tensor.to(rank.device) for tensor in batch))


def text_batches(
    sequences: Sequences, in_epochs: bool, settings: TrainSettings, rank: Rank, steps: range
) -> Iterator[TextBatch]:
    """Crops start anywhere. Wrapped blocks are fixed, and come in one permutation for each epoch."""
    order = Order(len(sequences), settings.global_batch, settings.seed)

    def offsets_of(step: int) -> np.ndarray:
        positions = order.positions(step, rank)
        if in_epochs:
            return order.examples_at(positions) * sequences.stride
        random = RowRandom.of(torch.from_numpy(positions), "crop", settings.seed)
        return random.integers("offset", sequences.tokens - sequences.stride + 1).numpy()

    def read(wanted: tuple[int, np.ndarray]) -> TextBatch:
        step, offsets = wanted
        tokens, first = torch.from_numpy(sequences.at(offsets)), rank.index * len(offsets)
        return TextBatch.of(tokens, first, step, settings.global_batch, "train", settings.seed)

    return map(TextBatch._make, prefetch_to_device(read, ((step, offsets_of(step)) for step in steps), rank.device))
