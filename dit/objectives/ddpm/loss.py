"""The hybrid loss: squared error trains the noise estimate, and the variational bound trains the variance."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dit.objectives.ddpm.chain import Chain
from dit.objectives.guidance import Denoiser, drop_labels
from dit.randomness import RowRandom


@dataclass(frozen=True)
class DDPMLoss:
    """The training objective: a uniform step, fresh noise, and now and then the null label in place of the true one."""

    chain: Chain
    null_label: int
    label_dropout: float

    def __call__(self, model: Denoiser, x0: Tensor, y: Tensor, random: RowRandom) -> dict[str, Tensor]:
        t = random.integers("timestep", self.chain.steps)
        y = drop_labels(y, self.label_dropout, self.null_label, random)
        mse, vb = loss_terms(model, self.chain, x0, y, t, random.normal("noise", x0.shape[1:]))
        return {"loss": (mse + vb).mean(), "mse": mse.mean(), "vb": vb.mean()}


def loss_terms(model: Denoiser, chain: Chain, x0: Tensor, y: Tensor, t: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    """Per example: the mean squared error, and this step's term of the bound in bits per value."""
    xt = chain.diffuse(x0, eps, t)
    eps_estimate, v = model(xt, t, y).chunk(2, dim=1)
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
