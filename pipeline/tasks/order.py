"""What each step trains on: a function of the seed, the step and the position in the global batch alone."""

import threading
from functools import lru_cache

import numpy as np
import torch

from dit.randomness import RowRandom
from infra.launch.rank import Rank


class Order:
    """Epoch after epoch, each one permutation of all the examples. A batch may span two."""

    def __init__(self, examples: int, global_batch: int, seed: int) -> None:
        self.examples, self.global_batch, self.seed = examples, global_batch, seed
        self._permutation, self._lock = lru_cache(maxsize=4)(self._permute), threading.Lock()

    def positions(self, step: int, rank: Rank) -> np.ndarray:
        """Return this rank's places in the endless stream of examples. Steps count from 0."""
        rank_batch = self.global_batch // rank.count
        return step * self.global_batch + rank.index * rank_batch + np.arange(rank_batch)

    def examples_at(self, positions: np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(positions, self.examples)
        with self._lock:  # Otherwise every reading thread would sort a new epoch for itself.
            return np.concatenate([self._permutation(int(n))[places[epochs == n]] for n in np.unique(epochs)])

    def _permute(self, epoch: int) -> np.ndarray:
        # By our own hash, not a library's shuffle, which an upgrade in the middle of a run could change.
        return RowRandom.of(torch.arange(self.examples), "order", self.seed, epoch).keys.numpy().argsort()
