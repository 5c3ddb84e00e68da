"""How a stage is to be run, as opposed to what it computes."""

from dataclasses import dataclass
from typing import Any

import torch
import yaml

from infra.devices import check_compiler, default_device, has_fast_bf16
from pipeline.settings.stages import Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Options:
    ranks_per_node: int | None = None
    dry_run: bool = False


def choose_precision(requested: Precision | None) -> Precision:
    return requested or ("bf16" if has_fast_bf16(default_device()) else "fp32")


def choose_compile(requested: bool | None) -> bool:
    compile = default_device().type == "cuda" if requested is None else requested
    if compile:
        check_compiler(default_device())
    return compile


def show_plan(stage: str, settings: dict[str, Any]) -> None:
    """What a dry run prints."""
    print(yaml.safe_dump({stage: settings}, sort_keys=False, allow_unicode=True), end="")
