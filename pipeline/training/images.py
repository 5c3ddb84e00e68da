"""A DiT on latent shards."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from dit.models.config import DiTConfig, Routing
from dit.models.dit import DiT
from dit.models.routing import Route
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.loss import DDPMLoss
from dit.objectives.flow.loss import FlowLoss
from dit.weights.native import Description
from infra.errors import UserError
from infra.launch.rank import Rank
from infra.storage.files import Location
from pipeline.identity import format_1
from pipeline.identity.content import fingerprint
from pipeline.identity.differences import inputs
from pipeline.settings.recipe import Recipe
from pipeline.settings.training import TrainSettings
from pipeline.shards import latents
from pipeline.shards.format import ShardManifest
from pipeline.shards.reader import ShardReader
from pipeline.training.batches import LatentBatch, Order, latent_batches
from pipeline.training.subject import Course, Subject


@dataclass(frozen=True)
class Images(Subject):
    config: DiTConfig

    @classmethod
    def read(cls, data: Location, recipe: Recipe) -> Self:
        wanted = recipe.encode.size
        if not data.exists():
            raise UserError(
                f"{data} does not exist. Make it with `dit encode SOURCE {data} --size {wanted}`. "
                "With `imagenet` in the site file, the two paths may be left out."
            )
        shards = ShardManifest.read(data, "latents")
        if (size := shards.settings["size"]) != wanted:
            raise UserError(
                f"The recipe is for {wanted} px, but {data} was encoded at {size} px. "
                f"Encode with --size {wanted}, or train with --size {size}."
            )
        return cls(data, shards, recipe.model.config(size, len(shards.classes or ())))

    @property
    def unit(self) -> tuple[str, int]:
        return "images", 1

    @property
    def summary(self) -> str:
        return f"{self.shards.count:,} images of {self.config.classes:,} classes"

    def recorded(self) -> dict[str, Any]:
        by_sizes = format_1.latents_fingerprint(self.shards.settings, self.shards.shards)
        data = {"location": str(self.data.resolve()), "images": self.shards.count, "fingerprint": by_sizes}
        return {"data": data} | inputs(data=latents.identity(self.shards))

    def describe(self, settings: TrainSettings) -> Description:
        labels = ShardReader(self.data, self.shards).labels
        own = {
            "unseen_labels": settings.unseen_labels(np.unique(labels).tolist(), self.config.classes),
            "class_names": fingerprint(self.shards.classes),
        }
        return Description(model=self.config, kind="ema", latents=latents.described(self.shards).model_copy(update=own))

    def open(self, settings: TrainSettings, rank: Rank) -> Course:
        reader, shape = ShardReader(self.data, self.shards), self.config.latent_shape
        order = Order(len(reader), settings.global_batch, settings.seed)
        objective, until = self._objective(settings, rank), settings.routing_until

        def loss(routing: Routing | None, network: DiT, batch: LatentBatch) -> dict[str, Tensor]:
            route = routing and Route.draw(routing, self.config.tokens, batch.random)
            return objective(partial(network, route=route), batch.draw_latents(), batch.labels, batch.random)

        return Course(
            reader,
            batches=lambda steps: latent_batches(reader, order, steps, shape, rank),
            blank=lambda rows: LatentBatch.blank(rows, shape, rank.device),
            loss=partial(loss, settings.routing_at(0, self.config)),
            later_losses={until: partial(loss, None)} if until and settings.routing_share else {},
        )

    def _objective(self, settings: TrainSettings, rank: Rank) -> DDPMLoss | FlowLoss:
        labels = (self.config.classes, settings.label_dropout)
        if self.config.objective == "ddpm":
            return DDPMLoss(Chain(device=rank.device), *labels)
        return FlowLoss(*labels, settings.times == "logit-normal", settings.direction_loss)
