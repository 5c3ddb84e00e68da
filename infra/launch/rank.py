"""A process's rank in its job. The launcher sets every field, and nothing is guessed from host names.

PyTorch is imported where it is used, because a process that only starts ranks would wait seconds for it.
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

type Work[Result] = Callable[[Rank], Result]


@dataclass(frozen=True)
class Rank:
    """`index`, `count` and `local_index` are PyTorch's RANK, WORLD_SIZE and LOCAL_RANK."""

    index: int = 0
    count: int = 1
    local_index: int = 0
    local_count: int = 1
    """The number of ranks that share this machine's cores."""
    rendezvous: Path | tuple[str, int] | None = None
    """The file of a FileStore, or the host and port of a TCPStore. A single rank needs neither."""
    gpu: int | None = None
    """The index of this rank's GPU among the visible ones. The default is `local_index`."""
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
        """Return this rank's part of independent pieces of work."""
        return pieces[self.index :: self.count]

    def progress(self, label: str, total: int) -> AbstractContextManager[Callable[[float], None]]:
        """Track progress through this rank's share. The shares are alike, so only rank 0 shows a bar."""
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
        """Initialise the default process group, and end with a barrier."""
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


def open_store() -> "torch.distributed.TCPStore":
    """Serve a rendezvous for ranks on several nodes. It takes a free port, and listens on every address."""
    import torch.distributed as dist

    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
