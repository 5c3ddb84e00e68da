"""Stateless random numbers. Each one is a hash of the seed, the row that it belongs to and its purpose.

A row therefore gets the same numbers in any batch, on any rank and device, and after any restart. The hash is
SplitMix64 (Steele, Lea and Flood, 2014), computed on int64 tensors, whose arithmetic wraps around.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from dit.kernels.fusion import fused, table

_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def derive_seed(*parts: int | str) -> int:
    """Hash the parts into a 63-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def _top_bits(z: Tensor, count: int) -> Tensor:
    return (z >> (64 - count)) & (2**count - 1)  # >> alone would copy the sign bit


def splitmix64(seed: Tensor | int, index: Tensor) -> Tensor:
    """Return output number `index`, counted from 0, of the generator seeded with `seed`."""
    return _mix((index + 1) * _GAMMA + seed)


def _mix(z: Tensor) -> Tensor:
    z = (z ^ _top_bits(z, 34)) * _MULTIPLIERS[0]
    z = (z ^ _top_bits(z, 37)) * _MULTIPLIERS[1]
    return z ^ _top_bits(z, 33)


@table
def _increments(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """As a table, they cannot be taken by a compiler for addresses, which it might compute in 32 bits."""
    return ((torch.arange(math.prod(shape), device=device) + 1) * _GAMMA).view(shape)


@fused
def _uniform(seeds: Tensor, increments: Tensor) -> Tensor:
    bits = _mix(seeds.view(-1, *[1] * increments.ndim) + increments)
    return (_top_bits(bits, 52).double() + 0.5) * 2**-52


@fused
def _normal(seeds: Tensor, increments: Tensor) -> Tensor:
    return (math.sqrt(2) * torch.erfinv(2 * _uniform(seeds, increments) - 1)).float()


@dataclass(frozen=True)
class RowRandom:
    """Draws random numbers for a batch, with one key per row. The same `purpose` always gives the same numbers."""

    keys: Tensor

    @classmethod
    def of(cls, rows: Tensor, *context: int | str) -> Self:
        return cls(splitmix64(derive_seed(*context), rows))

    def uniform(self, purpose: str, shape: tuple[int, ...] = ()) -> Tensor:
        """Return float64 values of shape (rows, *shape), strictly between 0 and 1."""
        return _uniform(self.keys ^ derive_seed(purpose), _increments(tuple(shape), self.keys.device))

    def normal(self, purpose: str, shape: tuple[int, ...]) -> Tensor:
        return _normal(self.keys ^ derive_seed(purpose), _increments(tuple(shape), self.keys.device))

    def integers(self, purpose: str, high: int) -> Tensor:
        return (self.uniform(purpose) * high).long()
