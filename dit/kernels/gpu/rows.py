"""Helpers for the kernels in which one program holds a token's whole row."""

import triton
import triton.language as tl
from torch import Tensor

from dit.kernels import fp8

_EXPONENT_BITS, _LEAST_MAXIMUM, _HEADROOM = map(tl.constexpr, (fp8.EXPONENT_BITS, fp8.LEAST_MAXIMUM, fp8.HEADROOM))

ROWS_IN_A_SUM = 16
"""Each program of a backward kernel handles this many rows, and writes one partial sum over them."""


def row_options(width: int) -> dict[str, int]:
    """Choose a block size and warp count that give each thread about eight values, which is one 16-byte load."""
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(16, max(1, block // 256))}


def wanted(tensor: Tensor) -> Tensor | None:
    return tensor if tensor.numel() else None


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@triton.jit
def below(indices, limit, exists):
    """Return (indices < limit) & exists for a scalar `exists`. With `&`, Triton 3.9's interpreter gives integers."""
    return indices < tl.where(exists, limit, 0)


@triton.jit
def load(pointer, mask):
    return tl.load(pointer, mask, other=0).to(tl.float32)


@triton.jit
def store_operand(x, values, codes, scales, row, at, mask):
    """Store x as is, quantised as `fp8.quantise` does it, or both. x must be zero outside the row."""
    if values is not None:
        tl.store(values + at, x, mask)
    if codes is not None:
        largest = tl.maximum(tl.max(tl.abs(x)), _LEAST_MAXIMUM).to(tl.float32)
        scale = (largest.to(tl.int32, bitcast=True) & _EXPONENT_BITS).to(tl.float32, bitcast=True) * _HEADROOM
        tl.store(codes + at, (x / scale).to(tl.float8e4nv), mask)
        tl.store(scales + row, scale)
