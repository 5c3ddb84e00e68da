"""How many examples a device takes at once."""

import torch

from infra.devices import Hardware

_CPU_ACTIVATION_BYTES = 2 * 2**30  # a larger micro-batch is no faster on a CPU
_USABLE_SHARE = 0.85  # the rest is for the CUDA context, NCCL and fragmentation


def state_bytes(parameters: int, ranks: int, zero: int, dtype: torch.dtype, averages: int = 1) -> float:
    """Estimate from above what training holds on one rank, other than activations."""
    sharded = (5 + averages) * 4 / ranks  # float32: weights, two moments, the gradient and ZeRO's copy of it
    working = 2 * dtype.itemsize / (ranks if zero == 3 else 1)  # weights, and the gradients that graphs keep
    return parameters * (sharded + working + (4 if zero == 1 else 0))


def activation_budget(hardware: Hardware, state: float) -> float:
    """It rests on the device's size and not on what is free, so a restart chooses the same micro-batch."""
    if hardware.memory_bytes is None:
        return _CPU_ACTIVATION_BYTES
    return _USABLE_SHARE * hardware.memory_bytes - state


def fitting_micro_batch(rank_batch: int, example_bytes: int, budget: float) -> int:
    """Return the largest divisor of `rank_batch` whose activations fit, or 1."""
    divisors = (size for size in range(1, rank_batch + 1) if rank_batch % size == 0)
    return max((size for size in divisors if size * example_bytes <= budget), default=1)
