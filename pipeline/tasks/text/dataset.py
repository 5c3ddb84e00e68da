"""A batch has `tokens`."""

from collections.abc import Callable
from typing import Any

import torch

from dit.batch import Batch
from dit.randomness import RowRandom
from dit.weights.native import Description, Tokens
from infra.launch.rank import Rank
from pipeline.identity.differences import inputs
from pipeline.shards.reader import ShardReader
from pipeline.shards.tokens import Sequences
from pipeline.tasks.base import Dataset
from pipeline.tasks.order import Order


class TokenDataset(Dataset):
    unit = "tokens"

    @property
    def units_per_example(self) -> int:
        return self.config.length

    def summary(self) -> str:
        note = " (with too few set aside for a validation loss)" * (self.tokens(validation=True) < self.config.length)
        return f"{self.tokens(validation=False):,} tokens{note}"

    def recorded(self) -> dict[str, Any]:
        shards = self.shards
        data = {
            "location": str(self.folder.resolve()),
            "tokenizer": shards.settings["tokenizer"],
            "documents": sum(shard.documents or 0 for shard in shards.shards),
            "fingerprint": shards.identity,
        }
        return {"objective": self.recipe.langdit.objective(), "data": data} | inputs(data=shards.identity)

    def describe(self) -> Description:
        made, packing = self.shards.settings, self.recipe.langdit.packing
        tokens = Tokens(tokenizer=made["tokenizer"], fingerprint=made["fingerprint"], packing=packing)
        return Description(model=self.config, kind="ema", tokens=tokens)

    def validation(self, rank: Rank) -> list[Batch]:
        """It has the same windows and noise every time, for every seed."""
        if self.tokens(validation=True) < self.config.length:
            return []
        sequences, total = self._sequences(validation=True), self.recipe.train.global_batch
        first, rows = rank.index * total // rank.count, total // rank.count
        offsets = sequences.spread(self.recipe.train.validation_batches * total).reshape(total, -1).T
        mine = ({"tokens": torch.from_numpy(sequences.at(batch[first:][:rows]))} for batch in offsets)
        return [Batch.of(data, first, n, total, "validation").to(rank.device) for n, data in enumerate(mine)]

    def tokens(self, *, validation: bool) -> int:
        """Wrapped blocks drop each document's BOS."""
        wrapped = self.recipe.langdit.packing == "wrapped"
        return sum((each.tokens or 0) - wrapped * (each.documents or 0) for each in self.shards.split(validation))

    def open(self, rank: Rank) -> tuple[ShardReader, Callable[[int], Batch]]:
        """Crops start anywhere. Wrapped blocks are fixed, and come in one permutation for each epoch."""
        sequences, train = self._sequences(validation=False), self.recipe.train
        order = Order(len(sequences), train.global_batch, train.seed)

        def read(step: int) -> Batch:
            positions = order.positions(step, rank)
            if self.recipe.langdit.packing == "wrapped":
                offsets = order.examples_at(positions) * sequences.stride
            else:
                random = RowRandom.of(torch.from_numpy(positions), "crop", train.seed)
                offsets = random.integers("offset", sequences.tokens - sequences.stride + 1).numpy()
            data = {"tokens": torch.from_numpy(sequences.at(offsets))}
            return Batch.of(data, rank.index * len(offsets), step, train.global_batch, "train", train.seed)

        return sequences.reader, read

    def _sequences(self, *, validation: bool) -> Sequences:
        length, packing = self.config.length, self.recipe.langdit.packing
        return Sequences(self.folder, self.shards, length, packing, validation=validation)
