"""Equal steps along dx / ds = velocity, from standard normal x. The state stays float32."""

from torch import Tensor

from dit.objectives.guidance import Denoiser, Guidance


def euler(model: Denoiser, steps: int, x: Tensor, y: Tensor, guidance: Guidance = Guidance()) -> Tensor:
    for step in range(steps):
        s = step / steps
        x = x + guidance.at(s, model)(x, x.new_full(y.shape, s), y) / steps
    return x


def heun(model: Denoiser, steps: int, x: Tensor, y: Tensor, guidance: Guidance = Guidance()) -> Tensor:
    """Second order, for two calls a step. Both are guided or neither, so that no step spans a jump in the field."""
    for step in range(steps):
        s, velocity = x.new_full(y.shape, step / steps), guidance.at(step / steps, model)
        first = velocity(x, s, y)
        x = x + (first + velocity(x + first / steps, s + 1 / steps, y)) / (2 * steps)
    return x
