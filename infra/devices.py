"""What a device can do."""

import os
import time
from contextlib import AbstractContextManager

import torch


def cpu_cores() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the machine has."""
    return len(os.sched_getaffinity(0))


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.device_count() else torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The measured rate of large matrix products, in operations a second: the ceiling for any network."""
    side = 8192 if device.type == "cuda" else 1024
    a = torch.randn(side, side, device=device, dtype=dtype)  # on constants a GPU draws less power, and clocks higher
    fastest = float("inf")
    for _ in range(5):
        synchronize(device)
        start = time.perf_counter()
        torch.mm(a, a)
        synchronize(device)
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * side**3 / fastest


def exact_float32() -> AbstractContextManager:
    """By default, cuDNN's float32 convolutions round their inputs to ten bits."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
