"""What ranks send each other under ZeRO-1: each gradient once, to its owner, and each weight once, from its owner.

DeepSpeed decides who owns what, and keeps the float32 shards. Its own transfers would start a block late, make the
host wait for the device, and gather the weights while nothing else runs. These go on beside the blocks.
"""

from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from infra.launch.rank import Rank


def interleaved[Item](flats: Sequence[Item], ranks: int) -> list[Item]:
    """ZeRO cuts them in this order. Neighbouring blocks then have different owners, so links are busy both ways."""
    return [flat for first in range(ranks) for flat in flats[first::ranks]]


class Exchange:
    """Make it after `deepspeed.initialize`, which lays the `flats` in one buffer. Give them in the order of use."""

    def __init__(self, flats: Sequence[nn.Parameter], rank: Rank, accumulation: int) -> None:
        self._shares = {flat: _shares(flat, rank.count) if rank.count > 1 else [] for flat in flats}
        # Between two ranks a transfer uses the link one way only, so each way gets a queue of its own.
        self._groups = {1: _second_group(rank.timeout)} if rank.count == 2 else {}
        # Autograd would sum the micro-batches in bf16, and into a buffer that the next replay of a graph overwrites.
        self._sums = {flat: torch.zeros_like(flat, dtype=torch.float32) for flat in flats if accumulation > 1}
        self._hooks = [flat.register_post_accumulate_grad_hook(self._take) for flat in flats]
        self._reductions: dict[nn.Parameter, list] = {}
        self._arrivals: dict[nn.Parameter, list] = {}
        self._weights_are_stale = False
        self.is_last_pass = False

    def _take(self, flat: nn.Parameter) -> None:
        if flat in self._sums and flat.grad is not None:
            self._sums[flat].add_(flat.grad)
            flat.grad = None
        if self.is_last_pass:
            self._send(flat)

    def _send(self, flat: nn.Parameter) -> None:
        if flat in self._sums:
            flat.grad = self._sums[flat].to(flat.dtype, copy=True)
            self._sums[flat].zero_()
        if flat.grad is not None:
            gradient = flat.grad.view(-1)
            self._reductions[flat] = [
                dist.reduce(gradient[part], owner, group=self._groups.get(owner), async_op=True)
                for owner, part in self._shares[flat]
            ]

    def finish_gradients(self) -> None:
        """Afterwards, the part of each gradient that this rank owns is the sum over all ranks."""
        for flat in self._shares:
            if flat not in self._reductions:  # The last pass did not use it, but an earlier one may have.
                self._send(flat)
        while self._reductions:
            for reduction in self._reductions.popitem()[1]:
                reduction.wait()

    def note_update(self, **_: object) -> None:
        """This stands in for DeepSpeed's all-gather. Started now, it would hold up the loop's small collectives."""
        self._weights_are_stale = True

    def start_weights(self) -> None:
        if self._weights_are_stale:
            self._weights_are_stale = False
            for flat, shares in self._shares.items():
                self._arrivals[flat] = [
                    dist.broadcast(flat.data.view(-1)[part], owner, self._groups.get(owner), async_op=True)
                    for owner, part in shares
                ]

    def wait_for(self, *flats: nn.Parameter) -> None:
        """On a GPU the stream waits, and the host does not."""
        for flat in flats:
            for arrival in self._arrivals.pop(flat, ()):
                arrival.wait()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


@cache
def _second_group(timeout: timedelta) -> Any:
    return dist.new_group(timeout=timeout)


def _shares(flat: nn.Parameter, ranks: int) -> list[tuple[int, slice]]:
    """Return each owner with its part of `flat`. Rank r owns the r-th of the buffer's equal shards."""
    shard = flat.untyped_storage().nbytes() // flat.element_size() // ranks
    start, stop = int(flat.storage_offset()), int(flat.storage_offset()) + flat.numel()
    owners = range(start // shard, (stop - 1) // shard + 1)
    return [(r, slice(max(start, r * shard) - start, min(stop, (r + 1) * shard) - start)) for r in owners]
