"""From standard normal x to a clean latent. The state stays float32 whatever the network computes in."""

import torch
from torch import Tensor

from dit.objectives.base import Request, Sampler
from dit.objectives.ddpm.chain import TRAINING_STEPS, Chain
from dit.objectives.ddpm.loss import DDPM
from dit.objectives.guidance import Denoiser


class Ancestral(Sampler, name="ddpm"):
    for_objective, max_steps = DDPM.name, TRAINING_STEPS

    def __call__(self, model: Denoiser, x: Tensor, request: Request) -> Tensor:
        chain, y = Chain(request.steps, x.device), request.labels
        for position in reversed(range(chain.steps)):
            i = torch.full_like(y, position)
            eps, v = request.guidance.at(chain.progress[position], model)(x, chain.timesteps[i], y).chunk(2, dim=1)
            x, log_variance = chain.reverse_step(x, eps, v, i)
            if position:
                x = x + (0.5 * log_variance).exp() * request.random.normal(f"step {position}", x.shape[1:])
        return x


class DDIM(Sampler, name="ddim"):
    """It is deterministic: each step noises the estimate of x_0 again, less, with the estimated noise."""

    for_objective, max_steps = DDPM.name, TRAINING_STEPS

    def __call__(self, model: Denoiser, x: Tensor, request: Request) -> Tensor:
        chain, y = Chain(request.steps, x.device), request.labels
        for position in reversed(range(chain.steps)):
            i = torch.full_like(y, position)
            eps, _ = request.guidance.at(chain.progress[position], model)(x, chain.timesteps[i], y).chunk(2, dim=1)
            x0 = chain.estimate_x0(x, eps, i)
            x = chain.diffuse(x0, eps, i - 1) if position else x0
        return x
