"""From standard normal x to a clean latent. The state stays float32 whatever the network computes in."""

from collections.abc import Callable

import torch
from torch import Tensor

from dit.objectives.ddpm.chain import Chain
from dit.objectives.guidance import Denoiser, Guidance


def ddpm(
    model: Denoiser, chain: Chain, x: Tensor, y: Tensor, noise: Callable[[int], Tensor], guidance: Guidance = Guidance()
) -> Tensor:
    """Ancestral sampling. `noise(i)` is the standard normal draw added on leaving position i."""
    for position in reversed(range(chain.steps)):
        i = torch.full_like(y, position)
        eps, v = guidance.at(chain.progress[position], model)(x, chain.timesteps[i], y).chunk(2, dim=1)
        mean, log_variance = chain.reverse_step(x, eps, v, i)
        x = mean + (0.5 * log_variance).exp() * noise(position) if position else mean
    return x


def ddim(model: Denoiser, chain: Chain, x: Tensor, y: Tensor, guidance: Guidance = Guidance()) -> Tensor:
    """Deterministic sampling: each step noises the estimate of x_0 again, less, with the estimated noise."""
    for position in reversed(range(chain.steps)):
        i = torch.full_like(y, position)
        eps, _ = guidance.at(chain.progress[position], model)(x, chain.timesteps[i], y).chunk(2, dim=1)
        x0 = chain.estimate_x0(x, eps, i)
        x = chain.diffuse(x0, eps, i - 1) if position else x0
    return x
