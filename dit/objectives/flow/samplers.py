"""From standard normal x at s = 0 to a latent at s = 1, in steps that are equal before the time shift."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torch import Tensor

from dit.objectives.base import Request, Sampler
from dit.objectives.flow.loss import Flow
from dit.objectives.flow.time_shift import shifted
from dit.objectives.guidance import Denoiser

_LAST_NOISY_LEVEL = 0.96


def _steps(request: Request, levels: Sequence[float] = ()) -> Iterator[tuple[float, float]]:
    """Yield each step's time s and length h."""
    levels = levels or [step / request.steps for step in range(request.steps + 1)]
    return ((s, later - s) for s, later in pairwise(shifted(level, request.time_shift) for level in levels))


class Euler(Sampler, name="euler"):
    for_objective = Flow.name

    def __call__(self, model: Denoiser, x: Tensor, request: Request) -> Tensor:
        y = request.labels
        for s, h in _steps(request):
            x = x.add(request.guidance.at(s, model)(x, x.new_full(y.shape, s), y), alpha=h)
        return x


class Heun(Sampler, name="heun"):
    """It is of second order. A step's two calls are both guided or neither, so no step spans a jump in the field."""

    for_objective, calls_per_step = Flow.name, 2

    def __call__(self, model: Denoiser, x: Tensor, request: Request) -> Tensor:
        y = request.labels
        for s, h in _steps(request):
            velocity = request.guidance.at(s, model)
            first = velocity(x, x.new_full(y.shape, s), y)
            x = x.add(first + velocity(x.add(first, alpha=h), x.new_full(y.shape, s + h), y), alpha=h / 2)
        return x


class EulerMaruyama(Sampler, name="sde"):
    """dx = ((1 + s) v - x) ds + sqrt(2 (1 - s)) dW has the flow's marginals. REPA and its successors are scored by it.

    As there, the state is float64, and the last step goes from s = 0.96 to 1 without noise.
    """

    for_objective = Flow.name

    def __call__(self, model: Denoiser, noise: Tensor, request: Request) -> Tensor:
        x, y, last = noise.double(), request.labels, request.steps - 1
        levels = [*(_LAST_NOISY_LEVEL * step / last for step in range(request.steps)), 1.0]
        for step, (s, h) in enumerate(_steps(request, levels)):
            v = request.guidance.at(s, model)(x.to(noise.dtype), noise.new_full(y.shape, s), y).double()
            x = x + h * ((1 + s) * v - x)
            if step < last:
                x = x.add(request.random.normal(f"step {step}", x.shape[1:]), alpha=math.sqrt(2 * (1 - s) * h))
        return x.to(noise.dtype)
