"""Ancestral sampling: K transitions and K + 1 calls."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from dit.kernels.fusion import fused
from dit.models.langdit import LangDiT
from dit.models.logits import Logits
from dit.models.schedules import alpha_sigma
from dit.objectives.base import Request, Sampler
from dit.objectives.langflow.sampler import euler_step
from dit.objectives.plaid.loss import Plaid


class Ancestral(Sampler, name="ancestral"):
    for_objective, aliases = Plaid.name, ("ddpm",)

    def __call__(self, model: LangDiT, z: Tensor, request: Request) -> Tensor:
        def noise(step: int) -> Tensor:
            return request.random.normal(f"step {step}", z.shape[1:])

        return sample(model, z, request.steps, noise, request.temperature).argmax()


class Euler(Sampler, name="euler"):
    for_objective, aliases = Plaid.name, ("ddim",)

    def __call__(self, model: LangDiT, z: Tensor, request: Request) -> Tensor:
        return sample(model, z, request.steps, None, request.temperature).argmax()


@fused
def ancestral_step(z: Tensor, estimate: Tensor, gamma: Tensor, next_gamma: Tensor, noise: Tensor) -> Tensor:
    """A draw from q(z' | z, x = estimate)."""
    (alpha, _), (next_alpha, next_sigma) = alpha_sigma(gamma), alpha_sigma(next_gamma)
    fresh = -(next_gamma - gamma).expm1()
    return (1 - fresh) * next_alpha / alpha * z + fresh * next_alpha * estimate + next_sigma * fresh.sqrt() * noise


@fused
def tempered(z: Tensor, estimate: Tensor, gamma: Tensor, temperature: float) -> Tensor:
    """The estimate whose implied noise is divided by the temperature."""
    return estimate / temperature + (1 - 1 / temperature) * z / alpha_sigma(gamma)[0]


@torch.no_grad()
def sample(
    model: LangDiT, z: Tensor, steps: int, noise: Callable[[int], Tensor] | None, temperature: float = 1.0
) -> Logits:
    """Start from standard normal z. Without `noise` for each step, the steps are Euler's."""
    gammas = model.schedule.level(torch.linspace(1, 0, steps + 1, dtype=torch.float64, device=z.device))
    vocabulary, estimate, z = model.vocabulary(), None, z.double()
    for step, (gamma, next_gamma) in enumerate(pairwise(gammas)):
        estimate = model.denoise(z.float(), gamma.expand(len(z)), estimate, vocabulary).estimate()
        move = (z, tempered(z, estimate.double(), gamma, temperature), gamma, next_gamma)
        z = ancestral_step(*move, noise(step)) if noise else euler_step(*move)
    return model.denoise(z.float(), gammas[-1].expand(len(z)), estimate, vocabulary)
