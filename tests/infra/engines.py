"""A small training problem, solved by the engine and by plain PyTorch."""

import copy

import torch

from dit.batch import Batch
from dit.execution import Execution
from dit.objectives.ddpm.loss import DDPM
from dit.randomness import RowRandom
from infra.engine.optimizer import AdamW
from infra.engine.zero import Engine
from tests.support import joined, relative_error

RATE = 1e-3


class Problem:
    execution = Execution()
    """Only the engine's model gets it."""

    def __init__(self, model, global_batch, device="cpu"):
        self.model, self.global_batch, self.device = model, global_batch, device
        self.objective = DDPM(model.config)

    def loss(self, network, batch):
        """A batch is the numbers of its rows, and a factor that a test can poison."""
        rows, factor = batch
        random = RowRandom.of(rows, "problem")
        x0 = random.normal("data", self.model.config.latent_shape)
        data = {"latents": x0, "conditions": rows % (self.model.config.classes + 1), "keys": random.keys}
        terms = self.objective(network, Batch(data, self.global_batch))
        return {"loss": terms["loss"] * factor}

    def rows(self, step):
        return torch.arange(step * self.global_batch, (step + 1) * self.global_batch, device=self.device)

    def engine(self, rank, adamw, *, zero, dtype, micro_batch, **options):
        self.rank, self.micro_batch = rank, micro_batch
        sizes = {"micro_batch": micro_batch, "accumulation": self.global_batch // rank.count // micro_batch}
        execution = Execution(zero=zero, precision="fp32" if dtype == torch.float32 else "bf16", **sizes | options)
        return Engine(
            copy.deepcopy(self.model).set_execution(self.execution),
            self.loss,
            self.micro_batches(0)[0],
            adamw,
            execution,
            rank,
        )

    def micro_batches(self, step):
        return [(rows, 1.0) for rows in self.rows(step).chunk(self.rank.count)[self.rank.index].split(self.micro_batch)]

    def plain_training(self, adamw, steps):
        model = copy.deepcopy(self.model).to(self.device)
        weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        ema = {name: torch.zeros_like(weight, dtype=torch.float64) for name, weight in weights.items()}
        optimizer = torch.optim.AdamW(weights.values(), RATE, adamw.betas, adamw.epsilon, adamw.weight_decay)
        for step in range(steps):
            optimizer.zero_grad()
            self.loss(model, (self.rows(step), 1.0))["loss"].backward()
            norm = torch.nn.utils.clip_grad_norm_(weights.values(), adamw.clip_norm or float("inf"))
            optimizer.step()
            ema = {name: ema[name].lerp(weights[name].detach().double(), 1 - adamw.ema_decay) for name in ema}
        ema = {name: average / (1 - adamw.ema_decay**steps) for name, average in ema.items()}
        moments = {
            key: {name: optimizer.state[w][key] for name, w in weights.items()} for key in ("exp_avg", "exp_avg_sq")
        }
        return {"raw": weights, "ema": ema, **moments}, norm

    def gradient_error(self, rank, **execution):
        """Against fp32, on the second step, where stale buffers would show. At beta1 = 0, exp_avg is the gradient."""
        engine = self.engine(rank, AdamW(betas=(0.0, 0.999)), **execution)
        for step in (1, 0):
            engine.step(self.micro_batches(step), learning_rate=0.0)
        state = engine.gather()
        if not rank.is_leader:
            return 0.0
        expected, _ = self.plain_training(AdamW(betas=(0.0, 0.999)), steps=1)
        return relative_error(joined(state.parts["exp_avg"]), joined(expected["exp_avg"]))
