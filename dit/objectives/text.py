"""What the two text formulations share: a batch, and self-conditioning."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from dit.models.langdit import LangDiT
from dit.models.logits import Vocabulary
from dit.randomness import RowRandom


class TextBatch(NamedTuple):
    """Consecutive rows of one global batch. Every field has a value for each row."""

    tokens: Tensor
    positions: Tensor
    """In the global batch."""
    steps: Tensor
    keys: Tensor
    step_keys: Tensor
    """The same for all rows of a step."""

    @classmethod
    def of(cls, tokens: Tensor, first: int, step: int, global_batch: int, *context: int | str) -> Self:
        positions, steps = first + torch.arange(len(tokens)), torch.full((len(tokens),), step)
        keys = RowRandom.of(steps * global_batch + positions, *context).keys
        return cls(tokens, positions, steps, keys, RowRandom.of(steps, *context, "step").keys)

    @property
    def random(self) -> RowRandom:
        return RowRandom(self.keys)

    @property
    def shared_random(self) -> RowRandom:
        return RowRandom(self.step_keys)

    def shortcut_warmup(self, steps: int) -> Tensor:
        return ((self.steps[0] + (steps == 0)) / max(1, steps)).clamp(max=1)

    def self_conditioned(self, every: int) -> Tensor:
        """One row in `every`, from a random offset. Unlike a coin for each row, that bounds how many a batch has."""
        return (self.positions + self.shared_random.integers("self-conditioning", every)) % every == 0

    def split(self, rows: int) -> list["TextBatch"]:
        return [TextBatch(*parts) for parts in zip(*(tensor.split(rows) for tensor in self), strict=True)]


@torch.no_grad()
def bootstrap(
    model: LangDiT, z: Tensor, gamma: Tensor, vocabulary: Vocabulary, warmup: Tensor | float, chosen: Tensor, every: int
) -> Tensor:
    """u: the model's own first guess on the chosen rows, and zero on the others.

    The call always takes the same number of rows, or CUDA graphs would break and ZeRO-3 would deadlock.
    """
    rows = chosen.int().argsort(descending=True, stable=True)[: -(-len(z) // every)]
    logits = model.denoise(z[rows], gamma[rows], None, vocabulary, warmup)
    guess = logits.gated_estimate() if model.training and model.config.gate_self_conditioning else logits.estimate()
    return torch.zeros_like(z).index_copy_(0, rows, guess * chosen[rows].view(-1, 1, 1))
