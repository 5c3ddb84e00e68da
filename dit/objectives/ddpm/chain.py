"""The noising chain. Step 0 is nearly clean and the last step nearly pure noise."""

from fractions import Fraction

import torch
from torch import Tensor

from dit.kernels.fusion import fused

TRAINING_STEPS = 1000


def kept_timesteps(steps: int) -> list[int]:
    """`steps` evenly spaced training steps, both ends included. Fractions make a tie exact, and it goes to even."""
    if not 2 <= steps <= TRAINING_STEPS:
        raise ValueError(f"a chain has 2 to {TRAINING_STEPS} steps, not {steps}")
    return [round(Fraction(i * (TRAINING_STEPS - 1), steps - 1)) for i in range(steps)]


class Chain:
    """The linear schedule, respaced to `steps` steps.

    Methods take x (batch, channel, I, I) and positions i (batch,) in this chain; the network sees `timesteps[i]`.
    A_i is the share of signal variance left at position i.
    """

    def __init__(self, steps: int = TRAINING_STEPS, device: torch.device | str = "cpu") -> None:
        self.steps = steps
        timesteps = torch.tensor(kept_timesteps(steps))
        self.progress = (1 - timesteps.double() / (TRAINING_STEPS - 1)).tolist()
        """Each position's progress from noise at 0 to the data at 1, as a guidance interval measures it."""
        self.timesteps = timesteps.to(device)

        A = (1 - torch.linspace(1e-4, 0.02, TRAINING_STEPS, dtype=torch.float64)).cumprod(0)[timesteps]
        A_before = torch.cat([A.new_ones(1), A[:-1]])
        beta = 1 - A / A_before
        posterior_variance = beta * (1 - A_before) / (1 - A)
        posterior_variance[0] = posterior_variance[1]  # it is 0 there, which has no logarithm

        def table(values: Tensor) -> Tensor:
            return values.to(device, torch.float32).view(-1, 1, 1, 1)

        self.signal, self.noise = table(A.sqrt()), table((1 - A).sqrt())
        self.x0_weight = table(beta * A_before.sqrt() / (1 - A))
        self.xt_weight = table((1 - A_before) * (1 - beta).sqrt() / (1 - A))
        self.log_beta, self.posterior_log_variance = table(beta.log()), table(posterior_variance.log())

    @fused
    def diffuse(self, x0: Tensor, eps: Tensor, i: Tensor) -> Tensor:
        """x_i = sqrt(A_i) x_0 + sqrt(1 - A_i) eps."""
        return self.signal[i] * x0 + self.noise[i] * eps

    def estimate_x0(self, xt: Tensor, eps: Tensor, i: Tensor) -> Tensor:
        """The inverse of `diffuse`. Latents are unbounded, so it is never clipped."""
        return (xt - self.noise[i] * eps) / self.signal[i]

    def posterior_mean(self, x0: Tensor, xt: Tensor, i: Tensor) -> Tensor:
        """The mean of q(x_{i-1} | x_i, x_0)."""
        return self.x0_weight[i] * x0 + self.xt_weight[i] * xt

    @fused
    def reverse_step(self, xt: Tensor, eps: Tensor, v: Tensor, i: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log variance of p(x_{i-1} | x_i). v = -1 gives the posterior's variance and v = 1 gives beta."""
        mean = self.posterior_mean(self.estimate_x0(xt, eps, i), xt, i)
        share = (v + 1) / 2
        return mean, share * self.log_beta[i] + (1 - share) * self.posterior_log_variance[i]
