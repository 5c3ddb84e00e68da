"""AdamW, clipping, the skip of a non-finite step and the EMA, in one pass over this rank's float32 shard."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CPU_PIECE = 2**18


@dataclass(frozen=True)
class ParameterGroup:
    lr_factor: float = 1.0
    weight_decay: float = 0.0
    minimum: float | None = None


@dataclass(frozen=True)
class AdamW:
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float | None = None
    ema_decay: float = 0.9999
    ema_ramp: bool = False
    """After update n the decay is at most (1 + n) / (10 + n)."""
    ema_corrected: bool = True
    """Without the ramp, correct the EMA's bias as Adam does its moments', so that the initial weights have no part."""
    power_emas: Mapping[str, float] = field(default_factory=dict)
    """More averages by name, each with its gamma: after update n the decay is (1 - 1 / n)^(gamma + 1)."""
    groups: Mapping[str, ParameterGroup] = field(default_factory=dict)
    """By name, the few parameters that stay float32 and whole on every rank, each with its own settings."""

    @property
    def averages(self) -> tuple[str, ...]:
        return ("ema", *self.power_emas)

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", *self.averages)


class ShardOptimizer(torch.optim.Optimizer):
    """ZeRO replaces the parameters with one flat shard, so the EMA is optimizer state and is sharded for free.

    Every decision is taken on the device: nothing here makes the host wait. The first `step` only creates the state.
    """

    def __init__(
        self,
        parameters: list[Tensor],
        replicated: Mapping[str, Tensor],
        adamw: AdamW,
        device: torch.device,
        compile: bool,
        summed: int,
    ) -> None:
        """The shard's gradient is the sum over `summed` ranks, and their mean is wanted."""
        # One group: ZeRO calls `step` once for each, and the norm and the skip need the whole gradient at once.
        super().__init__(parameters, {"lr": 0.0})
        self.adamw, self._compiled, self._summed = adamw, compile, summed
        self.replicated = {
            name: {"raw": w} | {key: torch.zeros_like(w) for key in adamw.state_keys} for name, w in replicated.items()
        }
        # As a number each rate would be compiled anew, and the compiler reads a lone float64 value on the host.
        self._count_and_rate = torch.zeros(2, dtype=torch.float64, device=device)
        self.updates, self._learning_rate = self._count_and_rate.unbind()
        self.gradient_norm = torch.zeros((), device=device)
        kernel = torch.compile(fullgraph=True, dynamic=False) if compile else lambda function: function
        self._compose: Callable[..., Tensor] = kernel(_message)
        self._decide: Callable[..., tuple[Tensor, Tensor]] = kernel(self._decide_and_update_replicated)
        self._update: Callable[..., None] = kernel(_update)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        (shard,) = group["params"]
        state = self.state[shard]
        if not state:
            state.update({key: torch.zeros_like(shard) for key in self.adamw.state_keys})
            return

        # One collective gives the whole gradient's sum of squares, and the replicated parameters' mean gradients.
        own = [parts["raw"] for parts in self.replicated.values()]
        gradients = [torch.zeros_like(weights) if weights.grad is None else weights.grad for weights in own]
        message = self._compose(self._pieces(shard.grad), gradients, self._summed, ranks := dist.get_world_size())
        if ranks > 1:
            dist.all_reduce(message)
        self._learning_rate.fill_(group["lr"])
        self.gradient_norm, rates = self._decide(message)
        tensors = (shard.detach(), shard.grad, *(state[key] for key in self.adamw.state_keys))
        for pieces in zip(*map(self._pieces, tensors), strict=True):
            self._update(rates, *pieces)

    def _decide_and_update_replicated(self, message: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient's norm, and the scalars of the shard's update."""
        norm = (message[0] + message[1:].square().sum()).sqrt()
        self._count_and_rate[0].add_(norm.isfinite())
        _, *gradients = message.split([1, *(parts["raw"].numel() for parts in self.replicated.values())])
        for (name, parts), gradient in zip(self.replicated.items(), gradients, strict=True):
            own, weights = self.adamw.groups[name], parts["raw"]
            rates = self._rates(own.lr_factor, own.weight_decay, norm)
            moments_and_averages = [parts[key] for key in self.adamw.state_keys]
            _update(rates, weights, gradient.view_as(weights), *moments_and_averages, minimum=own.minimum)
        return norm, self._rates(1.0, self.adamw.weight_decay, norm, self._summed)

    def _pieces(self, flat: Tensor) -> tuple[Tensor, ...]:
        """Uncompiled, each operation is a pass of its own. On a CPU, small pieces keep those passes in the cache."""
        return (flat,) if self._compiled or flat.is_cuda else flat.split(_CPU_PIECE)

    def _rates(self, lr_factor: float, weight_decay: float, norm: Tensor, summed: int = 1) -> Tensor:
        """Compute the update's scalars in float64. A skipped step moves everything at a rate of zero."""
        adamw, (beta1, beta2) = self.adamw, self.adamw.betas
        finite, learning_rate = norm.isfinite(), self._count_and_rate[1] * lr_factor
        go, n = finite.double(), self._count_and_rate[0].clamp(min=1)
        clip = go if adamw.clip_norm is None else (adamw.clip_norm / (norm.double() + 1e-6)).clamp(max=1)
        # Adam's two bias corrections are folded into the step size and epsilon.
        correction = (1 - beta2**n).sqrt()
        if adamw.ema_ramp:
            ema_rate = (9 / (10 + n)).clamp(min=1 - adamw.ema_decay)
        else:
            ema_rate = (1 - adamw.ema_decay) / (1 - adamw.ema_corrected * adamw.ema_decay**n)
        return torch.stack(
            [
                torch.where(finite, clip / summed, 0),
                go * (1 - beta1),
                go * (1 - beta2),
                1 - go * (learning_rate * weight_decay),
                go * learning_rate * correction / (1 - beta1**n),
                correction * adamw.epsilon,
                go * ema_rate,
                *(go * (1 - (1 - 1 / n) ** (gamma + 1)) for gamma in adamw.power_emas.values()),
            ]
        ).float()


def _message(shard_gradient: tuple[Tensor, ...], replicated: list[Tensor], summed: int, ranks: int) -> Tensor:
    squares = torch.stack([piece.square().sum() for piece in shard_gradient]).sum() / summed**2
    return torch.cat([squares.view(1), *(gradient.flatten() / ranks for gradient in replicated)])


def _update(
    rates: Tensor,
    weights: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *averages: Tensor,
    minimum: float | None = None,
) -> None:
    clip, mean_rate, square_rate, shrink, step_size, epsilon, *average_rates = rates.unbind()
    gradient = (gradient * clip).nan_to_num_(0)  # a skipped step's clip is 0, which leaves only zeros and NaN
    exp_avg.lerp_(gradient, mean_rate)
    exp_avg_sq.lerp_(gradient.square_(), square_rate)
    weights.mul_(shrink).addcdiv_(exp_avg * -step_size, exp_avg_sq.sqrt().add_(epsilon))
    if minimum is not None:
        weights.clamp_(min=minimum)
    for average, rate in zip(averages, average_rates, strict=True):
        average.lerp_(weights, rate)
