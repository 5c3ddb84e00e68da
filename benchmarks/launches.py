"""The operators that the host calls one by one in a step, outside compiled code. Each takes some 15 µs on a GPU.

The counts do not depend on the width or the batch, so the models are narrow. They have the real number of blocks.
"""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import inputs
from benchmarks.case import Case
from benchmarks.measure import dit_here, isolated
from pipeline.training.monitor import Monitor

_COMPILED = ("Torch-Compiled Region", "CompiledFunctionBackward")
_BATCH = 4
_NARROW = ("width=64", "heads=2")


def launches(case: Case, scratch: Path) -> Iterator[tuple[str, str]]:
    small = Case("B/2", size=32, vocabulary=2048)
    latents, tokens = inputs.latent_shards(scratch / "latents", small.config, 64), scratch / "tokens"
    inputs.token_shards(tokens, small)
    (text := scratch / "text.yaml").write_text(json.dumps({"langdit": {"preset": "R7", "length": 16}}))
    trainings = {
        "DiT-B/2": ("dit-xl2-256", "--data", latents, "--size=32", "--model.name=B/2", *_narrow("model")),
        "LangDiT": (text, "--data", tokens, *_narrow("langdit")),
    }
    for name, arguments in trainings.items():
        flags = ("--out", scratch / name.replace("/", ""), "--steps=4", f"--global-batch={_BATCH}", *case.fast_path)
        yield f"{name}, a training step", _line(isolated(_in_training, *map(str, ("train", *arguments, *flags))).result)
    flags = ("--guidance=1.5", "--decoder", inputs.random_vae(scratch / "vae", [4] * 4), *case.fast_path)
    yield "DiT-B/2, a guided sampling step", _line(isolated(_in_sampling, scratch / "DiT-B2", *flags).result)
    flags = ("--decoder=embedded:prose-bpe", *case.fast_path)
    yield "LangDiT, a sampling step", _line(isolated(_in_sampling, scratch / "LangDiT", *flags).result)


def _narrow(section: str) -> list[str]:
    return [f"--{section}.{setting}" for setting in _NARROW]


def _line(calls: Counter[str]) -> str:
    compiled, views = calls.pop("compiled", 0), calls.pop("views", 0)
    return f"{calls.total()} eager operators, {views} views, {compiled} calls of compiled code"


def _in_training(*arguments: str) -> Counter[str]:
    """Count from the end of the second step to the end of the third, which neither logs nor saves."""
    profiler, record = profile(activities=[ProfilerActivity.CPU]), Monitor.record

    def recorded(monitor: Monitor, step: int, numbers: Any) -> None:
        record(monitor, step, numbers)
        {2: profiler.start, 3: profiler.stop}.get(step, lambda: None)()

    with patch.object(Monitor, "record", recorded):
        dit_here(*arguments)
    return count_calls(profiler)


def _in_sampling(run: Path, *flags: str) -> Counter[str]:
    """Take the difference that one more step makes, once all is compiled."""
    counts, folders = list[Counter[str]](), count()
    for steps in (4, 5, 4, 5):
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            dit_here("sample", str(run), f"{run}-{next(folders)}", f"--count={_BATCH}", f"--steps={steps}", *flags)
        counts.append(count_calls(profiler) if len(counts) > 1 else Counter[str]())
    return counts[3] - counts[2]


def count_calls(profiler: profile) -> Counter[str]:
    """Count by name the outermost operators. Those that only return a view launch nothing, and count as "views"."""
    calls: Counter[str] = Counter()

    def visit(event: Any) -> None:
        if event.name.startswith(_COMPILED):
            calls["compiled"] += 1
        elif event.name.startswith("aten::"):
            calls[event.name if _computes(event) else "views"] += 1
        else:
            for child in event.cpu_children:
                visit(child)

    for event in profiler.events() or ():
        if event.cpu_parent is None:
            visit(event)
    return calls


def _computes(event: Any) -> bool:
    """`reshape`, `to` and their like may return a view, and compute only if they call something that does."""
    operator = getattr(torch.ops.aten, event.name.removeprefix("aten::"))
    if any(getattr(operator, overload).is_view for overload in operator.overloads()):
        return any(_computes(child) for child in event.cpu_children if child.name.startswith("aten::"))
    return event.name != "aten::_has_compatible_shallow_copy_type"  # It only checks an assignment to `.data`.
