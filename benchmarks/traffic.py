"""What a training step sends between ranks."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.case import Case
from dit.execution import Execution
from dit.models.counting import parameters
from dit.models.dit import DiT
from infra.engine.optimizer import AdamW
from infra.engine.zero import Engine
from infra.launch.processes import run_ranks
from infra.launch.rank import Rank


class Traffic(TorchDispatchMode):
    """Notes each collective with the bytes of its largest tensor, and each matrix product, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[tuple[str, int]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__.strip("_").removesuffix("_base")
        if function.namespace == "c10d" or name == "mm":
            self.events.append((name, max(x.nbytes for x in tree_leaves(args) if isinstance(x, Tensor))))
        return function(*args, **kwargs or {})

    def collectives(self, least_bytes: int) -> dict[str, tuple[int, int]]:
        """Return the count and the bytes of each kind of collective."""
        large = [(name, size) for name, size in self.events if name != "mm" and size >= least_bytes]
        counts = Counter(name for name, _ in large)
        return {kind: (count, sum(size for name, size in large if name == kind)) for kind, count in counts.items()}


def collectives(case: Case, scratch: Path) -> Iterator[tuple[str, str]]:
    with patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo"):
        lines = run_ranks(partial(_of_a_step, case), [Rank(i, 2, i, 2) for i in range(2)])[0]
    yield from lines


def _of_a_step(case: Case, rank: Rank) -> list[tuple[str, str]]:
    x, label, lines = torch.zeros(1, *case.config.latent_shape), torch.zeros(1, dtype=torch.int64), []
    batch = (x, label, label)
    with rank.process_group():
        for zero in (1, 2, 3):
            execution, model = Execution(zero=zero, precision="bf16"), DiT(case.config)
            engine = Engine(model, lambda network, x: {"loss": network(*x).mean()}, batch, AdamW(), execution, rank)
            engine.step([batch], 0.0)
            with Traffic() as traffic:
                engine.step([batch], 0.0)
            engine.close()
            found = traffic.collectives(least_bytes=1024).items()
            parts = (f"{count} {kind}, {size / parameters(case.config):.2f}" for kind, (count, size) in found)
            lines.append(
                (f"ZeRO-{zero}, {case.model}, two ranks: collectives, and bytes a parameter", "; ".join(parts))
            )
    return lines
