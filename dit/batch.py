"""A batch is named tensors, with one row in each for every example."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dit.randomness import RowRandom


@dataclass(frozen=True)
class Batch:
    """It holds consecutive rows of one global batch, with their `positions` in it and the number of their `steps`."""

    tensors: dict[str, Tensor]
    global_batch: int

    @classmethod
    def of(cls, data: dict[str, Tensor], first: int, step: int, global_batch: int, *context: int | str) -> Self:
        """`first` is the position of the first row, and `context` seeds the random numbers."""
        rows = len(next(iter(data.values())))
        positions, steps = first + torch.arange(rows), torch.full((rows,), step)
        keys = RowRandom.of(steps * global_batch + positions, *context).keys
        step_keys = RowRandom.of(steps, *context, "step").keys
        return cls(data | {"positions": positions, "steps": steps, "keys": keys, "step_keys": step_keys}, global_batch)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    @property
    def random(self) -> RowRandom:
        """Each row's own random numbers, which depend on neither the ranks nor the micro-batch."""
        return RowRandom(self["keys"])

    @property
    def shared_random(self) -> RowRandom:
        """Random numbers that are the same for all rows of a step."""
        return RowRandom(self["step_keys"])

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, tensors={name: change(tensor) for name, tensor in self.tensors.items()})

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device))

    def split(self, rows: int) -> list[Self]:
        parts = zip(*(tensor.split(rows) for tensor in self.tensors.values()), strict=True)
        return [replace(self, tensors=dict(zip(self.tensors, part, strict=True))) for part in parts]
