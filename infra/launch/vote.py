"""Ranks agree on a yes or no at each step, without making the device wait for the host."""

import torch
import torch.distributed as dist
from torch import Tensor

from infra.launch.rank import Rank


class Vote:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._tally: Tensor | None = None
        self._counted = torch.cuda.Event() if rank.device.type == "cuda" else None

    def anyone(self, mine: bool) -> bool:
        """Return whether any rank voted yes in the previous call. The delay keeps the next step queued on the GPU."""
        if self._rank.count == 1:
            return mine
        if self._tally is not None:
            if self._counted:
                self._counted.synchronize()
            if self._tally.item():
                return True
        ballot = torch.full((1,), float(mine), device=self._rank.device)
        dist.all_reduce(ballot)
        self._tally = ballot.to("cpu", non_blocking=True)
        if self._counted:
            self._counted.record()
        return False
