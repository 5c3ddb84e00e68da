"""Keeps torch.compile's artifacts across nodes. Its own cache is in /tmp, which a requeued job seldom finds again.

Pointing that cache at a shared file system would have hundreds of ranks race for its locks. One file has no such race.
"""

from contextlib import suppress
from pathlib import Path

import torch

from infra.errors import Fault, UserError
from infra.launch.rank import Rank
from infra.storage.files import short_hash, write_bytes


class CompiledCode:
    """Loads what an earlier job compiled for the same `work`. PyTorch checks each entry, so a stale one only misses."""

    def __init__(self, folder: Path, work: object, rank: Rank, *, enabled: bool) -> None:
        device = torch.cuda.get_device_name(rank.device) if rank.device.type == "cuda" else "cpu"
        key = repr((work, device, rank.count, torch.__version__))
        self._file = folder / short_hash(key, 16)
        self._unsaved = enabled and rank.is_leader
        if enabled:
            allow_many_shapes()
            with suppress(OSError):
                torch.compiler.load_cache_artifacts(self._file.read_bytes())

    def keep(self) -> None:
        """Save the artifacts, once a whole step or batch has run. Only the first call writes."""
        unsaved, self._unsaved = self._unsaved, False
        if unsaved and (saved := torch.compiler.save_cache_artifacts()):
            store(self._file, saved[0])


def store(file: Path, content: bytes) -> None:
    with suppress(OSError, Fault, UserError):  # a home folder may be full, or read-only on compute nodes
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that will be run
        write_bytes(file, content)


def allow_many_shapes() -> None:
    """Raise Dynamo's limit of 8 recompilations: a block is compiled for each shape, execution path and mode."""
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
