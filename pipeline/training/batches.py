"""What each step trains on: a function of the seed, the step and the position in the global batch alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dit.randomness import RowRandom
from infra.background import prefetch
from infra.launch.rank import Rank
from pipeline.shards.latents import MOMENTS, VIEWS, read_moments
from pipeline.shards.reader import ShardReader


class Order:
    """Epoch after epoch, each one permutation of all the examples. A batch may span two."""

    def __init__(self, examples: int, global_batch: int, seed: int) -> None:
        self.examples, self.global_batch, self.seed = examples, global_batch, seed
        self._permutation = lru_cache(maxsize=2)(self._permute)

    def positions(self, step: int, rank: Rank) -> np.ndarray:
        """This rank's places in the endless stream of examples. Steps count from 0."""
        rank_batch = self.global_batch // rank.count
        return step * self.global_batch + rank.index * rank_batch + np.arange(rank_batch)

    def examples_at(self, positions: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(positions, self.examples)
        return np.concatenate([self._permutation(int(epoch))[places[epochs == epoch]] for epoch in np.unique(epochs)])

    def _permute(self, epoch: int) -> np.ndarray:
        # By our own hash, not a library's shuffle, which an upgrade in the middle of a run could change.
        return RowRandom.of(torch.arange(self.examples), "order", self.seed, epoch).keys.numpy().argsort()


class LatentBatch(NamedTuple):
    moments: Tensor
    labels: Tensor
    keys: Tensor

    @classmethod
    def blank(cls, rows: int, latent_shape: tuple[int, int, int], device: torch.device) -> Self:
        zeros = torch.zeros(rows, dtype=torch.int64, device=device)
        return cls(torch.zeros(rows, VIEWS, MOMENTS, *latent_shape, dtype=torch.float16, device=device), zeros, zeros)

    @property
    def random(self) -> RowRandom:
        return RowRandom(self.keys)

    def draw_latents(self) -> Tensor:
        """One of the two views at random, and a fresh draw from its posterior."""
        rows = torch.arange(len(self.keys), device=self.keys.device)
        mean, std = self.moments[rows, self.random.integers("view", VIEWS)].float().unbind(1)
        return mean + std * self.random.normal("posterior", mean.shape[1:])

    def split(self, rows: int) -> list["LatentBatch"]:
        return [LatentBatch(*parts) for parts in zip(*(tensor.split(rows) for tensor in self), strict=True)]


def latent_batches(
    reader: ShardReader, order: Order, steps: range, latent_shape: tuple[int, int, int], rank: Rank
) -> Iterator[LatentBatch]:
    """This rank's share of each step, on its device."""

    def read(wanted: tuple[np.ndarray, np.ndarray]) -> list[Tensor]:
        positions, examples = wanted
        return [
            torch.from_numpy(read_moments(reader, examples, latent_shape)),
            torch.from_numpy(reader.labels[examples].astype(np.int64)),
            RowRandom.of(torch.from_numpy(positions), "train", order.seed).keys,
        ]

    positions = (order.positions(step, rank) for step in steps)
    return map(
        LatentBatch._make, prefetch_to_device(read, ((at, order.examples_at(at)) for at in positions), rank.device)
    )


def prefetch_to_device[Wanted](
    read: Callable[[Wanted], Sequence[Tensor]], wanted: Iterable[Wanted], device: torch.device
) -> Iterator[list[Tensor]]:
    """Read some steps ahead of need. The threads make no CUDA call, which would break a graph's capture."""
    for tensors in prefetch(read, wanted, threads=4, depth=8):
        yield [x if device.type == "cpu" else x.pin_memory().to(device, non_blocking=True) for x in tensors]
