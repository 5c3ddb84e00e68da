"""A new objective with its sampler: EDM (Karras, Aittala, Aila and Laine, 2022), where x = x_0 + sigma eps."""

from itertools import pairwise

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from dit.batch import Batch
from dit.objectives.base import Objective, Request, Sampler, Terms
from dit.objectives.guidance import Denoiser


class EDM(Objective, name="edm"):
    class Settings(Objective.Settings):
        sigma_data: PositiveFloat = 1.0
        """The standard deviation of the latents."""
        log_sigma: tuple[float, PositiveFloat] = (-0.4, 1.0)
        """The mean and standard deviation of ln sigma in training."""

    def denoise(self, model: Denoiser, x: Tensor, sigma: Tensor, y: Tensor) -> Tensor:
        """Estimate x_0, with the preconditioning of the paper's Table 1. sigma is (batch, 1, 1, 1)."""
        data = self.settings.sigma_data
        total = (sigma**2 + data**2).sqrt()
        return (data / total) ** 2 * x + sigma * data / total * model(x / total, sigma.log().flatten() / 4, y)

    def forward(self, model: Denoiser, batch: Batch) -> Terms:
        x0, (mean, std) = batch["latents"], self.settings.log_sigma
        sigma = (mean + std * batch.random.normal("level", (1, 1, 1))).exp()
        x = x0 + sigma * batch.random.normal("noise", x0.shape[1:])
        error = F.mse_loss(self.denoise(model, x, sigma, batch["conditions"]), x0, reduction="none")
        return {"loss": ((sigma**-2 + self.settings.sigma_data**-2) * error).mean()}


class Karras(Sampler, name="karras"):
    """Euler steps on dx / dsigma = (x - estimate) / sigma."""

    for_objective = "edm"

    class Settings(Sampler.Settings):
        rho: PositiveFloat = 7.0
        """A higher value spends more of the steps on light noise."""

    def __call__(self, model: Denoiser, noise: Tensor, request: Request) -> Tensor:
        rho = self.settings.rho
        sigmas = [*(torch.linspace(80 ** (1 / rho), 0.002 ** (1 / rho), request.steps) ** rho).tolist(), 0]
        x = sigmas[0] * noise
        for step, (sigma, next_sigma) in enumerate(pairwise(sigmas)):
            guided = request.guidance.at(step / request.steps, model)
            estimate = self.objective.denoise(guided, x, x.new_full((len(x), 1, 1, 1), sigma), request.labels)
            x = estimate + next_sigma / sigma * (x - estimate)
        return x
