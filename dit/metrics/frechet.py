"""The Fréchet distance between Gaussians fitted to two sets of features. Everything is float64."""

from typing import NamedTuple

import torch
from torch import Tensor


class Gaussian(NamedTuple):
    mean: Tensor
    covariance: Tensor


class Moments:
    """Fits a Gaussian to a stream of (batch, features) tensors without storing them."""

    def __init__(self, features: int, device: torch.device) -> None:
        self.count = 0
        self.sum = torch.zeros(features, dtype=torch.float64, device=device)
        self.outer = torch.zeros(features, features, dtype=torch.float64, device=device)

    def add(self, features: Tensor) -> None:
        x = features.double()
        self.count += len(x)
        self.sum += x.sum(0)
        self.outer.addmm_(x.T, x)

    def gaussian(self) -> Gaussian:
        mean = self.sum / self.count
        return Gaussian(mean.cpu(), ((self.outer - self.count * torch.outer(mean, mean)) / (self.count - 1)).cpu())


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    """Compute |m_a - m_b|^2 + tr(C_a + C_b - 2 (C_a C_b)^(1/2)).

    With C = L L^T, the trace of the square root is the sum of the singular values of L_a^T L_b. Unlike a matrix square
    root, that stays real and accurate when there are fewer samples than features.
    """
    root_trace = torch.linalg.svdvals(_factor(a.covariance).T @ _factor(b.covariance)).sum()
    distance = (a.mean - b.mean).square().sum() + a.covariance.trace() + b.covariance.trace() - 2 * root_trace
    return max(distance.item(), 0.0)


def _factor(covariance: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(covariance)
    real = variances > variances[-1] * 1e-14  # the other eigenvalues are zero up to rounding
    return axes[:, real] * variances[real].sqrt()
