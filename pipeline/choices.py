"""The defaults that depend on the device."""

import torch

from dit.kernels import fp8
from dit.kernels.tuning import Tuning
from infra.devices import Hardware
from infra.errors import UserError
from pipeline.settings.tuned import Precision, Tuned

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""Of the working weights and the activations."""

LONG_ON_A_CPU = 100_000
"""Gflops of work, some ten minutes on two cores, over which compiling repays its minute."""


def choose_precision(requested: Precision | None, hardware: Hardware) -> Precision:
    return requested or ("bf16" if hardware.has_fast_bf16 else "fp32")


def check_precision(precision: Precision | None, width: int, hardware: Hardware) -> None:
    if precision == "fp8" and not hardware.runs_fp8:
        raise UserError("fp8 needs a GPU of compute capability 8.9 or later, such as an H100. Use --precision bf16.")
    if precision == "fp8" and width % fp8.ALIGNMENT:
        raise UserError(f"fp8 needs a width that is a multiple of {fp8.ALIGNMENT}, not {width}. Use --precision bf16.")


def choose_tuning(settings: Tuned, hardware: Hardware, gflops: float = 0, precision: Precision | None = None) -> Tuning:
    """`gflops` is the work in all. It matters only on a CPU."""
    on_gpu, missing = hardware.kind == "cuda", hardware.missing_for_compile
    compile = on_gpu or (gflops > LONG_ON_A_CPU and not missing) if settings.compile is None else settings.compile
    tuning = Tuning(compile, kernels=settings.kernels and on_gpu, fp8=precision == "fp8")
    if (tuning.compile or tuning.kernels) and missing:
        raise UserError(
            f"Compiling needs {missing}. Install them, or turn compiling off, which is slower: "
            "--no-compile and no --kernels, or `compile: false` in the recipe or site file."
        )
    return tuning
