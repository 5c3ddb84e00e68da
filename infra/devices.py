"""What a device can do."""

import ctypes
import logging
import os
import shutil
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from infra.errors import UserError


def cpu_cores() -> int:
    """Count the cores that this process may use, which under a scheduler are fewer than the machine has."""
    return len(os.sched_getaffinity(0))


def gpu_count() -> int:
    count = torch.cuda.device_count()  # this asks the driver, and counts GPUs that CUDA cannot start on too
    if count and not torch.cuda.is_available():
        raise UserError(
            f"There are GPUs here, but PyTorch {torch.__version__} cannot use them. Their driver is probably too "
            "old: install a PyTorch built for that driver, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    return count


def default_device() -> torch.device:
    return torch.device("cuda", 0) if gpu_count() else torch.device("cpu")


@dataclass(frozen=True)
class Hardware:
    """What a plan needs to know about a rank's device. It is picklable, as a plan may be made on another machine."""

    kind: str
    memory_bytes: int | None
    """The GPU's memory, or None for a CPU."""
    has_fast_bf16: bool
    missing_for_compile: str | None = None
    runs_fp8: bool = True
    """This is true for a CPU, which emulates fp8."""
    is_guess: bool = False
    name: str = ""
    """The GPU's model name, which is empty for a CPU."""

    @classmethod
    def here(cls) -> Self:
        device = default_device()
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        runs_fp8 = device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        return cls(device.type, memory, has_fast_bf16(device), _missing_for_compile(device), runs_fp8, name=name)

    @classmethod
    def typical(cls, gpu: bool) -> Self:
        """Guess the hardware, so that a request can be checked before its nodes are known."""
        return cls("cuda" if gpu else "cpu", 80 * 10**9 if gpu else None, gpu, is_guess=True)


def _missing_for_compile(device: torch.device) -> str | None:
    """torch.compile builds Python extensions: in C, through Triton, for a GPU, and in C++ for a CPU."""
    variable, compiler = ("CC", "gcc") if device.type == "cuda" else ("CXX", "g++")
    headers = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")
    if shutil.which(os.environ.get(variable, compiler)) and headers.exists():
        return None
    return f"{compiler} (or ${variable}) and Python's headers, {headers}"


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether the hardware has bf16 matmuls. Emulated ones are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def keep_freed_memory() -> None:
    """Have malloc reuse large blocks. Otherwise every step on a CPU faults all its tensors' pages in again."""
    trim_threshold, mmap_max, libc = -1, -4, ctypes.CDLL(None)  # from malloc.h
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def set_up_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        keep_freed_memory()
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns that there is no GPU


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the FLOP/s of large matmuls, which is the ceiling for any network."""
    is_emulated = dtype == torch.bfloat16 and not has_fast_bf16(device)  # one large matmul would take seconds
    side = 8192 if device.type == "cuda" else 192 if is_emulated else 1024
    a = torch.randn(side, side, device=device, dtype=dtype)  # on constants a GPU draws less power, and clocks higher
    fastest = float("inf")
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        torch.mm(a, a)
        synchronize(device)
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * side**3 / fastest
