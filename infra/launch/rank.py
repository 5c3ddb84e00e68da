"""A process's place among its peers. The launcher sets every field; nothing is guessed from host names.

PyTorch is imported where it is used, as a process that only starts ranks would wait seconds for it.
"""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from infra.telemetry.terminal import progress

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Rank:
    index: int = 0
    count: int = 1
    local_index: int = 0
    local_count: int = 1
    """The ranks that share this machine's cores."""
    rendezvous: Path | tuple[str, int] | None = None
    """Where the ranks meet: a file, or the host and port of a TCPStore. A lone rank needs none."""
    gpu: int | None = None
    """Its number among the visible ones, where that is not `local_index`."""
    timeout: timedelta = timedelta(minutes=30)
    """How long a collective waits for the other ranks."""

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    @cached_property
    def device(self) -> "torch.device":
        import torch

        from infra.devices import gpu_count

        gpus = gpu_count()
        if not gpus:
            return torch.device("cpu")
        # A scheduler may show each rank only its own GPU, which is then number 0 for all of them.
        return torch.device("cuda", (self.local_index if self.gpu is None else self.gpu) if gpus > 1 else 0)

    @property
    def cores(self) -> int:
        from infra.devices import cpu_cores

        return max(1, cpu_cores() // self.local_count)

    def share[Piece](self, pieces: Sequence[Piece]) -> Sequence[Piece]:
        """This rank's part of independent pieces of work."""
        return pieces[self.index :: self.count]

    def progress(self, label: str, total: int) -> AbstractContextManager[Callable[[float], None]]:
        """Progress through this rank's share. The shares are alike, so only the leader shows its own."""
        label += f" on the first of {self.count} ranks" if self.count > 1 else ""
        return progress(label, total, show=self.is_leader)

    def seed(self, seed: int) -> None:
        """Seed this device's generator alone. `torch.manual_seed` visits every backend, too slowly for each step."""
        import torch

        device = self.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(seed)

    @contextmanager
    def process_group(self) -> Iterator[None]:
        """Join the other ranks, for collectives."""
        import torch.distributed as dist

        if not dist.is_initialized():  # DeepSpeed keeps the first group that it sees, so a process only ever has one
            gpu = self.device if self.device.type == "cuda" else None
            dist.init_process_group(
                "nccl" if gpu else "gloo",
                store=self._store(),
                rank=self.index,
                world_size=self.count,
                timeout=self.timeout,
                device_id=gpu,
            )
            atexit.register(dist.destroy_process_group)
        yield
        dist.barrier()

    def _store(self) -> "torch.distributed.Store":
        import torch.distributed as dist

        if isinstance(self.rendezvous, tuple):
            return dist.TCPStore(*self.rendezvous, timeout=self.timeout)
        return dist.FileStore(str(self.rendezvous), self.count) if self.rendezvous else dist.HashStore()
