"""The defaults that depend on the device."""

from dataclasses import replace
from typing import NamedTuple

import torch

from dit.execution import Tuning
from dit.kernels import fp8
from infra.devices import Hardware
from infra.engine.zero import Execution
from infra.errors import UserError
from infra.telemetry.terminal import say
from pipeline.settings.execution import ExecutionSettings, Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16}
"""Of the working weights and the activations."""

LONG_ON_A_CPU = 100_000
"""Gflops of work, some ten minutes on two cores, over which compiling repays its minute."""


class TunedPath(NamedTuple):
    """What makes a stage faster than plain PyTorch, in the order in which each is given up."""

    kernels: bool = False
    cuda_graphs: bool = False
    compile: bool = False

    def __str__(self) -> str:
        used = [name for name, is_on in zip(("kernels", "CUDA graphs", "compiling"), self, strict=True) if is_on]
        return " and ".join(filter(None, [", ".join(used[:-1]), *used[-1:]])) or "the plain path"

    def lower(self) -> "TunedPath":
        return self._replace(**{self._fields[self.index(True)]: False})

    def tuning(self, precision: Precision | None = None) -> Tuning:
        return Tuning(self.compile, self.kernels, fp8=precision == "fp8")

    def applied_to(self, execution: Execution) -> Execution:
        return replace(execution, compile=self.compile, cuda_graphs=self.cuda_graphs)


def choose_precision(requested: Precision | None, hardware: Hardware) -> Precision:
    return requested or ("bf16" if hardware.has_fast_bf16 else "fp32")


def check_precision(precision: Precision | None, width: int, hardware: Hardware) -> None:
    if precision == "fp8" and not hardware.runs_fp8:
        raise UserError("fp8 needs a GPU of compute capability 8.9 or later, such as an H100. Use --precision bf16.")
    if precision == "fp8" and width % fp8.ALIGNMENT:
        raise UserError(f"fp8 needs a width that is a multiple of {fp8.ALIGNMENT}, not {width}. Use --precision bf16.")


def choose_path(settings: ExecutionSettings, hardware: Hardware, gflops: float = 0) -> TunedPath:
    """What to try first. `gflops` is the work in all, and matters only on a CPU."""
    on_gpu, missing = hardware.kind == "cuda", hardware.missing_for_compile
    if missing and (settings.compile or (settings.kernels and on_gpu)):
        raise UserError(
            f"Compiling needs {missing}. Install them, or turn compiling off, which is slower: "
            "--no-compile and no --kernels, or `compile: false` in the recipe or site file."
        )
    if missing and on_gpu and settings.compile is None:
        say(f"Warning: compiling needs {missing}. Without them, this will be slower.")
    compile = (on_gpu or gflops > LONG_ON_A_CPU) and not missing if settings.compile is None else settings.compile
    kernels = compile and settings.self_check if settings.kernels is None else settings.kernels
    return TunedPath(kernels=kernels and on_gpu, compile=compile)
