"""The training loop, as one rank runs it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dit.models.dit import DiT
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.loss import DDPMLoss
from dit.randomness import derive_seed
from dit.weights.native import Description
from infra.background import Behind
from infra.devices import matmul_flops
from infra.engine.optimizer import AdamW
from infra.engine.zero import Engine, Execution, State
from infra.launch.rank import Rank
from infra.lease import Lease
from infra.telemetry.metrics import MetricsLog
from pipeline.settings.stages import TrainSettings
from pipeline.shards.format import ShardManifest
from pipeline.shards.reader import ShardReader
from pipeline.training import checkpoints
from pipeline.training.batches import LatentBatch, Order, latent_batches
from pipeline.training.monitor import Monitor

FLOPS_PER_MULTIPLY_ADD = 2 * 3  # a product and a sum, in the forward pass and twice in the backward pass


@dataclass(frozen=True)
class Trainer:
    data: Path
    run: Path
    description: Description
    settings: TrainSettings
    execution: Execution
    recorded_settings: dict[str, Any]
    first_step: int
    lease: Lease

    def train(self, rank: Rank) -> None:
        settings, config = self.settings, self.description.model
        reader = ShardReader(self.data, ShardManifest.read(self.data, "latents"))
        order = Order(len(reader), settings.global_batch, settings.seed)
        steps = range(self.first_step, settings.steps)
        with rank.gang(), Behind() as saver:
            ceiling = rank.count * matmul_flops(rank.device, self.execution.dtype)
            engine = self._start_engine(rank)
            log = MetricsLog(self.run, self.first_step, self.lease) if rank.is_leader else None
            monitor = Monitor(settings, log, FLOPS_PER_MULTIPLY_ADD * config.gflops * 1e9, ceiling)

            for step, batch in zip(steps, latent_batches(reader, order, steps, config.latent_shape, rank), strict=True):
                rank.seed(derive_seed("dropout", settings.seed, step, rank.index))
                numbers = engine.step(batch.split(self.execution.micro_batch), settings.learning_rate_at(step))
                done = step + 1
                monitor.record(done, numbers)
                saver.poll()
                if done % settings.checkpoint_every == 0 or self._is_milestone(done):
                    monitor.check(done)
                    saver.wait()  # so that host memory never holds two checkpoints
                    self._save_behind(saver, done, engine.gather(), rank)
            engine.close()

    def _start_engine(self, rank: Rank) -> Engine[LatentBatch]:
        settings, config = self.settings, self.description.model
        state = checkpoints.load(self.run, self.first_step) if self.first_step else None
        torch.manual_seed(derive_seed("weights", settings.seed))
        model = DiT.from_weights(config, dict(state.parts["raw"])) if state else DiT(config)
        objective = DDPMLoss(Chain(device=rank.device), config.classes, settings.label_dropout)
        return Engine(
            model,
            lambda network, batch: objective(network, batch.draw_latents(), batch.labels, batch.random),
            LatentBatch.blank(self.execution.micro_batch, config.latent_shape, rank.device),
            AdamW(
                betas=settings.betas,
                weight_decay=settings.weight_decay,
                clip_norm=settings.clip_norm,
                ema_decay=settings.ema_decay,
            ),
            self.execution,
            rank,
            state,
        )

    def _is_milestone(self, step: int) -> bool:
        return step == self.settings.steps or step % (self.settings.snapshot_every or self.settings.steps) == 0

    def _save_behind(self, saver: Behind, step: int, state: State, rank: Rank) -> None:
        def save() -> None:
            snapshot = self.settings.snapshot_every is None or self._is_milestone(step)
            checkpoints.save(
                self.run, step, state, self.description, self.recorded_settings, self.lease, snapshot=snapshot
            )
            checkpoints.prune(self.run, self.settings.keep_checkpoints)

        if rank.is_leader:
            saver.start(save)
