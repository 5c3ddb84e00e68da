"""The hybrid loss: squared error trains the noise estimate, and the variational bound trains the variance."""

import math
from functools import cache

import torch
from torch import Tensor

from dit.batch import Batch
from dit.kernels.fusion import fused
from dit.objectives.base import Objective, Terms
from dit.objectives.ddpm.chain import TRAINING_STEPS, Chain
from dit.objectives.guidance import Denoiser


class DDPM(Objective, name="ddpm"):
    """The network gives a variance value beside each noise estimate. Steps are drawn uniformly."""

    outputs_per_channel = 2

    def forward(self, model: Denoiser, batch: Batch) -> Terms:
        x0, random = batch["latents"], batch.random
        t, eps = random.integers("timestep", TRAINING_STEPS), random.normal("noise", x0.shape[1:])
        mse, vb = loss_terms(model, _training_chain(x0.device), x0, batch["conditions"], t, eps)
        return {"loss": (mse + vb).mean(), "mse": mse.mean(), "vb": vb.mean()}


@cache
def _training_chain(device: torch.device) -> Chain:
    return Chain(device=device)


def loss_terms(model: Denoiser, chain: Chain, x0: Tensor, y: Tensor, t: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    """Return for each example the mean squared error, and this step's term of the bound in bits per value."""
    xt = chain.diffuse(x0, eps, t)
    return _terms_of(model(xt, t, y), chain, x0, xt, t, eps)


@fused
def _terms_of(output: Tensor, chain: Chain, x0: Tensor, xt: Tensor, t: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    eps_estimate, v = output.chunk(2, dim=1)
    mse = (eps_estimate - eps).square().flatten(1).mean(1)

    mean, log_variance = chain.reverse_step(xt, eps_estimate.detach(), v, t)
    kl = gaussian_kl(chain.posterior_mean(x0, xt, t), chain.posterior_log_variance[t], mean, log_variance)
    nll = discretised_nll(x0, mean, log_variance)
    vb = torch.where(t == 0, nll.flatten(1).mean(1), kl.flatten(1).mean(1)) / math.log(2)
    return mse, vb


def gaussian_kl(mean_q: Tensor, log_variance_q: Tensor, mean_p: Tensor, log_variance_p: Tensor) -> Tensor:
    log_ratio = log_variance_q - log_variance_p
    return 0.5 * (log_ratio.exp() - 1 - log_ratio + (mean_q - mean_p).square() * (-log_variance_p).exp())


def discretised_nll(x0: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    """-ln P(the 8-bit bin around x0). A rule for pixels in -1..1, which the paper applies to latents as it is."""
    precision = (-0.5 * log_variance).exp()
    upper = _normal_cdf((x0 - mean + 1 / 255) * precision)
    lower = _normal_cdf((x0 - mean - 1 / 255) * precision)
    probability = torch.where(x0 < -0.999, upper, torch.where(x0 > 0.999, 1 - lower, upper - lower))
    return -probability.clamp(min=1e-12).log()


def _normal_cdf(a: Tensor) -> Tensor:
    return 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)))
