"""Each program holds one token's heads as two (head, half) tiles, the two halves that RoPE rotates into each other."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dit.kernels import query_key
from dit.kernels.gpu.rows import ROWS_IN_A_SUM, below, dense, load

_EPS = tl.constexpr(query_key.EPS)


def forward(qkv: Tensor, gains: Tensor | None, rotation: Tensor | None, heads: int) -> tuple[Tensor, ...]:
    shape = (*qkv.shape[:2], heads, qkv.shape[2] // (3 * heads))
    outputs = tuple(qkv.new_empty(shape) for _ in range(3))
    _forward[(shape[0] * shape[1],)](*map(dense, (qkv, gains, rotation)), *outputs, **_options(shape, rotation))
    return outputs


def backward(
    query_grad: Tensor,
    key_grad: Tensor,
    value_grad: Tensor,
    qkv: Tensor,
    gains: Tensor | None,
    rotation: Tensor | None,
) -> tuple[Tensor, ...]:
    shape, rows = query_grad.shape, qkv.shape[:2].numel()
    parts = triton.cdiv(rows, ROWS_IN_A_SUM)
    qkv_grad, sums = qkv.new_empty(qkv.shape), qkv.new_empty(parts, 2, shape[-1], dtype=torch.float32)
    inputs = map(dense, (query_grad, key_grad, value_grad, qkv, gains, rotation))
    _backward[(parts,)](*inputs, qkv_grad, sums, rows, ROWS=ROWS_IN_A_SUM, **_options(shape, rotation))
    return qkv_grad, sums.sum(0)


def _options(shape: tuple[int, ...], rotation: Tensor | None) -> dict[str, Any]:
    heads, half = shape[2], shape[3] // 2
    assert shape[3] == 2 * half
    return {
        "angles": 1 if rotation is None else rotation[0].numel() // half,  # tokens per example, or per batch
        "HEADS": heads,
        "HALF": half,
        "HEADS_BLOCK": triton.next_power_of_2(heads),
        "HALF_BLOCK": triton.next_power_of_2(half),
    }


@triton.jit
def _halves(pointer, mask, HALF: tl.constexpr):
    return load(pointer, mask), load(pointer + HALF, mask)


@triton.jit
def _store_halves(pointer, first, second, mask, HALF: tl.constexpr):
    tl.store(pointer, first, mask)
    tl.store(pointer + HALF, second, mask)


@triton.jit
def _normalise(first, second, HALF: tl.constexpr):
    rstd = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + _EPS)
    return first * rstd, second * rstd, rstd


@triton.jit
def _rotate(first, second, rotation, row, angles, features, SIGN: tl.constexpr, HALF: tl.constexpr):
    if rotation is not None:
        at = rotation + (row % angles) * HALF + features
        cos, sin = load(at, features < HALF), SIGN * load(at + angles * HALF, features < HALF)
        first, second = first * cos - second * sin, second * cos + first * sin
    return first, second


@triton.jit
def _forward(
    qkv, gains, rotation, query, key, value, angles,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * HALF * HEADS
    row = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    features = tl.arange(0, HALF_BLOCK)[None, :]
    tile, mask = heads * 2 * HALF + features, (heads < HEADS) & (features < HALF)
    for which in tl.static_range(3):
        first, second = _halves(qkv + (3 * row + which) * WIDTH + tile, mask, HALF)
        if which < 2:
            if gains is not None:
                first, second, _ = _normalise(first, second, HALF)
                first_gain, second_gain = _halves(gains + which * 2 * HALF + features, features < HALF, HALF)
                first, second = first * first_gain, second * second_gain
            first, second = _rotate(first, second, rotation, row, angles, features, 1, HALF)
        _store_halves((query, key, value)[which] + row * WIDTH + tile, first, second, mask, HALF)


@triton.jit
def _backward(
    query_grad, key_grad, value_grad, qkv, gains, rotation, qkv_grad, sums, rows, angles,
    ROWS: tl.constexpr, HEADS: tl.constexpr, HALF: tl.constexpr, HEADS_BLOCK: tl.constexpr, HALF_BLOCK: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * HALF * HEADS
    part = tl.program_id(0).to(tl.int64)
    heads = tl.arange(0, HEADS_BLOCK)[:, None]
    features = tl.arange(0, HALF_BLOCK)[None, :]
    tile = heads * 2 * HALF + features
    for which in tl.static_range(3):
        first_sum = tl.zeros((HEADS_BLOCK, HALF_BLOCK), tl.float32)
        second_sum = tl.zeros((HEADS_BLOCK, HALF_BLOCK), tl.float32)
        for offset in range(ROWS):
            row = part * ROWS + offset
            at, mask = (3 * row + which) * WIDTH + tile, (heads < HEADS) & below(features, HALF, row < rows)
            d1, d2 = _halves((query_grad, key_grad, value_grad)[which] + row * WIDTH + tile, mask, HALF)
            if which < 2:
                d1, d2 = _rotate(d1, d2, rotation, row, angles, features, -1, HALF)
                if gains is not None:
                    first, second = _halves(qkv + at, mask, HALF)
                    first, second, rstd = _normalise(first, second, HALF)
                    first_sum, second_sum = first_sum + d1 * first, second_sum + d2 * second
                    first_gain, second_gain = _halves(gains + which * 2 * HALF + features, features < HALF, HALF)
                    d1, d2 = d1 * first_gain, d2 * second_gain
                    along = tl.sum(d1 * first + d2 * second, 1, keep_dims=True) / (2 * HALF)
                    d1, d2 = (d1 - along * first) * rstd, (d2 - along * second) * rstd
            _store_halves(qkv_grad + at, d1, d2, mask, HALF)
        if which < 2:
            first_total, second_total = tl.sum(first_sum, 0, keep_dims=True), tl.sum(second_sum, 0, keep_dims=True)
            _store_halves(
                sums + (2 * part + which) * 2 * HALF + features, first_total, second_total, features < HALF, HALF
            )
