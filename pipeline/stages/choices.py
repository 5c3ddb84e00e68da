"""The defaults that depend on the device."""

import torch

from infra.devices import Hardware
from infra.errors import UserError
from pipeline.settings.stages import Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}


def choose_precision(requested: Precision | None, hardware: Hardware) -> Precision:
    return requested or ("bf16" if hardware.has_fast_bf16 else "fp32")


def choose_compile(requested: bool | None, hardware: Hardware) -> bool:
    compile = hardware.kind == "cuda" if requested is None else requested
    if compile and hardware.missing_for_compile:
        raise UserError(
            f"Compiling needs {hardware.missing_for_compile}. Install them, or turn compiling off, which is slower: "
            "--no-compile, or `compile: false` in the recipe or site file."
        )
    return compile
