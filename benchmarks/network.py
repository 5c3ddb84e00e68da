"""Two ranks train across a real link, beside PyTorch's DDP and FSDP2. All three compute in bf16."""

import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.case import Case
from benchmarks.link import Link, link
from dit.execution import Execution
from dit.models.config import DiTConfig
from dit.models.counting import parameters
from dit.models.dit import DiT
from infra.engine.optimizer import AdamW
from infra.engine.zero import Engine
from infra.launch.processes import run_ranks
from infra.launch.rank import Rank

_CONFIG = DiTConfig(depth=12, width=192, heads=3, patch=4)
_ROWS, _STEPS = 1, 3
_DDP_BYTES = 4
"""DDP sends this much for each parameter, in each direction."""
Step = Callable[[], object]


def network(case: Case, scratch: Path) -> Iterator[tuple[str, str]]:
    with link() as wire, patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
        yield from run_ranks(partial(_on_rank, wire), [Rank(i, 2, i, 2) for i in range(2)])[0]


def _on_rank(wire: Link, rank: Rank) -> list[tuple[str, str]]:
    wire.enter(rank.index)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # It warns of in-place changes, which are not made.
    count, lines = parameters(_CONFIG), []
    with rank.process_group():
        steps = {"ours": _ours(rank), "DDP": _ddp(), "FSDP2": _fsdp()}
        variants = {f"ours, ZeRO-{zero}, accumulation {n}": _ours(rank, zero, n) for zero in (1, 2) for n in (1, 4)}
        for name, step in (variants | {"DDP": steps["DDP"], "FSDP2": steps["FSDP2"]}).items():
            lines.append((f"Bytes a parameter on the link: {name}", f"{_bytes(step, wire) / count:.2f}"))
        arithmetic = _seconds(_ddp(alone=True))
        lines.append(("DDP's step without traffic", f"{arithmetic:.2f} s"))
        for slowness in (0, 1, 4):
            if slowness and rank.is_leader:
                wire.limit(_DDP_BYTES * count / (slowness * arithmetic))
            seconds = "; ".join(f"{name} {_seconds(step):.2f} s" for name, step in steps.items())
            title = f"DDP's traffic takes {slowness} x its arithmetic" if slowness else "the link has no limit"
            lines.append((f"A step when {title}", seconds))
    return lines


def _bytes(step: Step, wire: Link) -> int:
    step()
    dist.barrier()
    before = wire.bytes_sent()
    dist.barrier()
    step()
    dist.barrier()
    return wire.bytes_sent() - before


def _seconds(step: Step) -> float:
    step()
    seconds = []
    for _ in range(_STEPS):
        dist.barrier()
        start = time.perf_counter()
        step()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def _loss(model: Any, _: object = None) -> dict[str, torch.Tensor]:
    x, label = torch.randn(_ROWS, *_CONFIG.latent_shape), torch.zeros(_ROWS, dtype=torch.int64)
    return {"loss": (model(x, label, label)[:, :4] - x).square().mean()}


def _ours(rank: Rank, zero: int = Execution.zero, passes: int = 1) -> Step:
    execution = Execution(precision="bf16", zero=zero, micro_batch=_ROWS, accumulation=passes)
    return partial(Engine(DiT(_CONFIG), _loss, None, AdamW(), execution, rank).step, [None] * passes, 1e-4)


def _ddp(*, alone: bool = False) -> Step:
    """Its buckets are about a block, as its default of 25 MB is for models that are twenty times as large."""
    model = DistributedDataParallel(DiT(_CONFIG), bucket_cap_mb=2, gradient_as_bucket_view=True)
    return _plain_step(model, model.no_sync if alone else nullcontext, autocast=True)


def _fsdp() -> Step:
    """It is set to send the least: weights and gradients in bf16, and the weights once."""
    model, mesh = DiT(_CONFIG), init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, cast_forward_inputs=False)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    return _plain_step(model, nullcontext, autocast=False)


def _plain_step(model: Any, context: Callable, *, autocast: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)

    def step() -> None:
        with context():
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = _loss(model)["loss"]
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
