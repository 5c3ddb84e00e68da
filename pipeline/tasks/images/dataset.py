"""A batch has `latents`, their `labels`, and `conditions`: those labels with now and then the null one instead.

With a teacher it also has the `pixels` that the latents were made from, and the teacher's `features` of them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dit.batch import Batch
from dit.execution import Execution
from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.models.teacher import Teacher
from dit.objectives.guidance import drop_labels
from dit.weights.native import Description
from infra.launch.rank import Rank
from pipeline.identity import format_1
from pipeline.identity.content import fingerprint
from pipeline.identity.differences import inputs
from pipeline.identity.networks import teacher_identity
from pipeline.shards import latents
from pipeline.shards.reader import ShardReader
from pipeline.tasks.base import Dataset
from pipeline.tasks.order import Order


class LatentDataset(Dataset):
    unit = "images"

    def summary(self) -> str:
        vae, (channels, side, _) = self.shards.settings["vae"], self.config.latent_shape
        is_usual = latents.shape_of(self.shards) == (LATENT_CHANNELS, PIXELS_PER_LATENT)
        space = "" if is_usual else f", as {channels} x {side} x {side} latents of {vae}"
        return f"{self.shards.count:,} images of {self.config.classes:,} classes{space}"

    def recorded(self) -> dict[str, Any]:
        by_sizes = format_1.latents_fingerprint(self.shards.settings, self.shards.shards)
        data = {"location": str(self.folder.resolve()), "images": self.shards.count, "fingerprint": by_sizes}
        teacher = self.recipe.train.teacher
        return {"data": data} | inputs(
            data=latents.identity(self.shards), teacher=teacher and teacher_identity(teacher)
        )

    def describe(self) -> Description:
        labels = ShardReader(self.folder, self.shards).labels
        own = {
            "unseen_labels": self.recipe.train.unseen_labels(np.unique(labels).tolist(), self.config.classes),
            "class_names": fingerprint(self.shards.classes),
        }
        return Description(model=self.config, kind="ema", latents=latents.described(self.shards).model_copy(update=own))

    def open(self, rank: Rank) -> tuple[ShardReader, Callable[[int], Batch]]:
        reader, train = ShardReader(self.folder, self.shards), self.recipe.train
        order = Order(len(reader), train.global_batch, train.seed)

        def read(step: int) -> Batch:
            examples = order.examples_at(order.positions(step, rank))
            data = {
                "moments": torch.from_numpy(latents.read_moments(reader, examples, self.config.latent_shape)),
                "labels": torch.from_numpy(reader.labels[examples].astype(np.int64)),
            }
            if train.teacher:
                data["crops"] = torch.from_numpy(latents.read_crops(reader, examples, self.config.image_size))
            return Batch.of(data, rank.index * len(examples), step, train.global_batch, "train", train.seed)

        return reader, read

    def _draw(self, batch: Batch) -> Batch:
        """Take one of the two views at random, and a fresh draw from its posterior."""
        random, moments = batch.random, batch["moments"]
        rows, views = torch.arange(len(moments), device=moments.device), random.integers("view", latents.VIEWS)
        mean, std = moments[rows, views].float().unbind(1)
        conditions = drop_labels(batch["labels"], self.recipe.train.label_dropout, self.config.classes, random)
        drawn = {"latents": mean + std * random.normal("posterior", mean.shape[1:]), "conditions": conditions}
        if self.recipe.train.teacher:
            drawn["pixels"] = torch.where(views.view(-1, 1, 1, 1) == 1, batch["crops"].flip(2), batch["crops"])
        return replace(batch, tensors=batch.tensors | drawn)

    def teacher(self, rank: Rank, execution: Execution) -> Callable[[Batch], Batch]:
        if not (name := self.recipe.train.teacher):
            return super().teacher(rank, execution)
        teacher = Teacher(name, self.config.latent_size // self.config.patch, rank.device, execution)

        def add_features(batch: Batch) -> Batch:
            features = torch.cat([teacher(part) for part in batch["pixels"].split(execution.micro_batch)])
            return replace(batch, tensors=batch.tensors | {"features": features})

        return add_features
