"""Larger latents are harder to hide in noise, so their times are shifted toward it."""

import math

from torch import Tensor

_STABLE_DIFFUSIONS_VALUES = 4 * 32 * 32


def shift_for(latent_shape: tuple[int, int, int]) -> float:
    return max(1.0, math.sqrt(math.prod(latent_shape) / _STABLE_DIFFUSIONS_VALUES))


def shifted[Time: (float, Tensor)](s: Time, shift: float) -> Time:
    """It divides the ratio of signal to noise, s / (1 - s), by `shift`."""
    return s / (shift - (shift - 1) * s)
