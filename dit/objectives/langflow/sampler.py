"""Euler steps on the probability-flow ODE."""

from itertools import pairwise

import torch
from torch import Tensor

from dit.kernels.fusion import fused
from dit.models.langdit import LangDiT
from dit.models.logits import Logits
from dit.models.schedules import QUANTILE_CUTOFF, GumbelSchedule, alpha_sigma
from dit.objectives.base import Request, Sampler
from dit.objectives.langflow.loss import LangFlow


class Euler(Sampler, name="euler"):
    """No token is ever drawn from a distribution: the last call's argmax is taken."""

    for_objective, aliases = LangFlow.name, ("ddim",)

    def __call__(self, model: LangDiT, z: Tensor, request: Request) -> Tensor:
        return sample(model, z, levels(model.schedule, request.steps), request.temperature)[0].argmax()


def levels(schedule: GumbelSchedule, calls: int) -> Tensor:
    """Return levels from the noisiest down, evenly spaced in quantile."""
    ends = (1 - QUANTILE_CUTOFF, QUANTILE_CUTOFF)
    return schedule.level(torch.linspace(*ends, calls, dtype=torch.float64, device=schedule.location.device))


@fused
def euler_step(z: Tensor, estimate: Tensor, gamma: Tensor, next_gamma: Tensor) -> Tensor:
    """Keep the implied noise, (z - alpha xhat) / sigma, and move to the next level. In float64."""
    (alpha, sigma), (next_alpha, next_sigma) = alpha_sigma(gamma.double()), alpha_sigma(next_gamma.double())
    shrink = next_sigma / sigma
    return (shrink * z).addcmul_(next_alpha - shrink * alpha, estimate)


@torch.no_grad()
def sample(model: LangDiT, z: Tensor, gammas: Tensor, temperature: float = 1.0) -> tuple[Logits, Tensor]:
    """One call for each level, from standard normal z. The tokens are the argmax of the logits; z is the last state."""
    vocabulary, estimate = model.vocabulary(), None
    for gamma, next_gamma in pairwise(gammas):
        estimate = model.denoise(z, gamma.expand(len(z)), estimate, vocabulary).estimate(temperature)
        z = euler_step(z, estimate, gamma, next_gamma).float()
    return model.denoise(z, gammas[-1].expand(len(z)), estimate, vocabulary), z
