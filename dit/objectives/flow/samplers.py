"""Equal steps along dx / ds = velocity, from standard normal x. The state stays float32."""

from torch import Tensor

from dit.objectives.base import Request, Sampler
from dit.objectives.flow.loss import Flow
from dit.objectives.guidance import Denoiser


class Euler(Sampler, name="euler"):
    for_objective = Flow.name

    def __call__(self, model: Denoiser, x: Tensor, request: Request) -> Tensor:
        steps, y = request.steps, request.labels
        for step in range(steps):
            s = step / steps
            x = x + request.guidance.at(s, model)(x, x.new_full(y.shape, s), y) / steps
        return x


class Heun(Sampler, name="heun"):
    """It is of second order. A step's two calls are both guided or neither, so no step spans a jump in the field."""

    for_objective, calls_per_step = Flow.name, 2

    def __call__(self, model: Denoiser, x: Tensor, request: Request) -> Tensor:
        steps, y = request.steps, request.labels
        for step in range(steps):
            s, velocity = x.new_full(y.shape, step / steps), request.guidance.at(step / steps, model)
            first = velocity(x, s, y)
            x = x + (first + velocity(x + first / steps, s + 1 / steps, y)) / (2 * steps)
        return x
