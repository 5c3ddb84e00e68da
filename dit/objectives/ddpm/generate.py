"""Latents from a trained model. Each row's noise depends on that row's key alone."""

from typing import Literal

import torch
from torch import Tensor

from dit.models.dit import DiT
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.samplers import ddim, ddpm
from dit.objectives.guidance import guided
from dit.randomness import RowRandom


@torch.no_grad()
def generate(
    model: DiT,
    chain: Chain,
    labels: Tensor,
    random: RowRandom,
    *,
    sampler: Literal["ddpm", "ddim"],
    guidance: float,
    guided_channels: int,
) -> Tensor:
    shape = model.config.latent_shape
    denoiser = guided(model, guidance, guided_channels, null_label=model.config.classes)
    x = random.normal("start", shape)
    if sampler == "ddim":
        return ddim(denoiser, chain, x, labels)
    return ddpm(denoiser, chain, x, labels, lambda position: random.normal(f"step {position}", shape))
