"""The likelihood bound from the ODE. With lam = exp(-g / 2) and y = z / sigma, the flow is dy / dlam = xhat."""

from typing import Literal

import torch
from torch import Tensor

from dit.models.langdit import LangDiT
from dit.models.schedules import alpha_sigma
from dit.randomness import RowRandom

Mode = Literal["total", "frozen", "none"]
"""What self-conditioning is in the divergence: differentiated, a constant (which is no true bound), or absent."""


@torch.no_grad()
def negative_log_likelihood(model: LangDiT, tokens: Tensor, random: RowRandom, steps: int, mode: Mode) -> Tensor:
    """Return nats for each sequence, by Heun's method. Euler steps give a value below the entropy of the source."""
    gammas = model.schedule.level(torch.linspace(0, 1, steps + 1, dtype=torch.float64, device=tokens.device))
    vocabulary, codes = model.vocabulary(), model.codes(tokens)

    def self_cond(z: Tensor, gamma: Tensor) -> Tensor | None:
        with torch.set_grad_enabled(mode == "total" and z.requires_grad):
            return None if mode == "none" else model.denoise(z, gamma, None, vocabulary).estimate()

    def velocity(y: Tensor, level: int, purpose: str) -> tuple[Tensor, Tensor]:
        """xhat, and Hutchinson's estimate of its divergence in y."""
        gamma, probe = gammas[level].expand(len(y)), random.normal(purpose, y.shape[1:])
        sigma = alpha_sigma(gamma)[1]
        with torch.enable_grad():
            z = (sigma * y).float().requires_grad_()
            estimate = model.denoise(z, gamma, self_cond(z, gamma), vocabulary).estimate()
            (pulled_back,) = torch.autograd.grad(estimate, z, probe)
        return estimate.detach().double(), (sigma * pulled_back * probe).sum((1, 2))

    gamma, noise = gammas[0].expand(len(tokens)), random.normal("noise", codes.shape[1:]).double()
    alpha, sigma = alpha_sigma(gamma)
    y = alpha / sigma * codes + noise
    z = (sigma * y).float()
    total = model.denoise(z, gamma, self_cond(z, gamma), vocabulary).cross_entropy(tokens)[1].double().sum(1)
    for level, step in enumerate((-gammas / 2).exp().diff()):
        first, first_divergence = velocity(y, level, f"probe {level}")
        second, second_divergence = velocity(y + step * first, level + 1, f"second probe {level}")
        y = y + step * (first + second) / 2
        total -= step * (first_divergence + second_divergence) / 2
    # |noise|^2 in place of its mean, L m, cancels most of the variance of |y|^2.
    return total + (y.square() - noise.square()).sum((1, 2)) / 2
