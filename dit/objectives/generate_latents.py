"""Latents from a trained DiT of either objective. Each row's noise depends on that row's key alone."""

import torch
from torch import Tensor

from dit.models.config import Sampler
from dit.models.dit import DiT
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.samplers import ddim, ddpm
from dit.objectives.flow.samplers import euler, heun
from dit.objectives.guidance import Guidance
from dit.randomness import RowRandom


@torch.no_grad()
def generate_latents(
    model: DiT, labels: Tensor, random: RowRandom, sampler: Sampler, steps: int, guidance: Guidance
) -> Tensor:
    shape = model.config.latent_shape
    x = random.normal("start", shape)
    if sampler in ("euler", "heun"):
        return (euler if sampler == "euler" else heun)(model, steps, x, labels, guidance)
    chain = Chain(steps, x.device)
    if sampler == "ddim":
        return ddim(model, chain, x, labels, guidance)
    return ddpm(model, chain, x, labels, lambda position: random.normal(f"step {position}", shape), guidance)
