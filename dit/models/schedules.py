"""Learned noise schedules. A level is g = ln(noise variance / signal variance), so large g is noisy."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.kernels.fusion import fused

QUANTILE_CUTOFF = 1e-5
PLAID_SCHEDULE_UNITS = 1024


@fused
def alpha_sigma(gamma: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors of z = alpha x + sigma eps, shaped to multiply (batch, length, features)."""
    gamma = gamma.view(-1, 1, 1)
    return (-gamma).sigmoid().sqrt(), gamma.sigmoid().sqrt()


class GumbelSchedule(nn.Module):
    """LangFlow's. It models the loss at each level, so that equal steps in quantile carry equal information."""

    def __init__(self, location: float, scale: float, entropy: float) -> None:
        super().__init__()
        self.location, self.scale, self.entropy = (nn.Parameter(torch.tensor(x)) for x in (location, scale, entropy))

    @fused
    def level(self, quantile: Tensor) -> Tensor:
        """Q(q) = mu - beta ln(-ln q), in float64. It is a constant: a live one would drift towards easy levels."""
        quantile = quantile.double().clamp(QUANTILE_CUTOFF, 1 - QUANTILE_CUTOFF)
        return (self.location.double() - self.scale.double() * (-quantile.log()).log()).detach()

    def expected_loss(self, gamma: Tensor) -> Tensor:
        """M(g) = A exp(-exp(-(g - mu) / beta))."""
        return self.entropy * (-(-(gamma - self.location) / self.scale).exp()).exp()


class MonotoneSchedule(nn.Module):
    """Plaid's: g(t) = low + (high - low) G(t), where G rises from 0 to 1 as a sum of tanh units."""

    def __init__(self) -> None:
        super().__init__()
        self.low, self.high = nn.Parameter(torch.tensor(-3.0)), nn.Parameter(torch.tensor(6.0))
        self.steepness, self.offset, self.height = (nn.Parameter(torch.randn(PLAID_SCHEDULE_UNITS)) for _ in range(3))

    def shape(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """G(t) and G'(t), in float64. The constant factor 0.01 of the published form cancels."""
        steepness, height = F.softplus(self.steepness.double()), F.softplus(self.height.double())
        times = torch.cat([t.double(), torch.arange(2, dtype=torch.float64, device=t.device)])
        units = (steepness * (times[:, None] - 0.5) + self.offset.double()).tanh()
        y, derivative = (units * height).sum(1), ((1 - units[:-2].square()) * steepness * height).sum(1)
        return (y[:-2] - y[-2]) / (y[-1] - y[-2]), derivative / (y[-1] - y[-2])

    def stretch(self, shape: Tensor, derivative: Tensor) -> tuple[Tensor, Tensor]:
        """g and g' from G and G'."""
        span = self.high.double() - self.low.double()
        return self.low.double() + span * shape, span * derivative

    def level(self, t: Tensor) -> Tensor:
        return self.stretch(*self.shape(t))[0]
