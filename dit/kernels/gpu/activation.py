import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dit.kernels.fp8 import empty_operand
from dit.kernels.gpu.rows import ROWS_IN_A_SUM, below, load, row_options, store_operand, wanted

# The tanh approximation of GELU equals u sigmoid(a u + b u^3), which needs only one exponential.
_A, _B = tl.constexpr(math.sqrt(8 / math.pi)), tl.constexpr(0.044715 * math.sqrt(8 / math.pi))
_COLUMNS = 1024


def forward(u: Tensor, bias: Tensor, gated: bool, with_values: bool, with_codes: bool) -> tuple[Tensor, ...]:
    width = u.shape[-1] // (1 + gated)
    outputs = empty_operand(u, width, with_values, with_codes)
    options = row_options(width if with_codes else min(width, _COLUMNS))  # an fp8 scale needs the whole row
    grid = (u.shape[:-1].numel(), triton.cdiv(width, options["BLOCK"]))
    _forward[grid](u.contiguous(), bias, *map(wanted, outputs), width, gated, **options)
    return outputs


def backward(grad: Tensor, u: Tensor, bias: Tensor, gated: bool) -> tuple[Tensor, ...]:
    rows, width = grad.shape[:-1].numel(), grad.shape[-1]
    options = row_options(min(width, _COLUMNS))
    grid = (triton.cdiv(rows, 2 * ROWS_IN_A_SUM), triton.cdiv(width, options["BLOCK"]))
    u_grad, sums = u.new_empty(u.shape), u.new_empty(grid[0], len(bias), dtype=torch.float32)
    inputs = (grad.contiguous(), u.contiguous(), bias)
    _backward[grid](*inputs, u_grad, sums, rows, width, gated, 2 * ROWS_IN_A_SUM, **options)
    return u_grad, sums.sum(0).to(bias.dtype)


@triton.jit
def _forward(u, bias, values, codes, scales, WIDTH: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, mask = row * WIDTH * (1 + GATED) + columns, columns < WIDTH
    x = load(u + at, mask) + load(bias + columns, mask)
    if GATED:
        y = x * tl.sigmoid(x) * (load(u + at + WIDTH, mask) + load(bias + columns + WIDTH, mask))
    else:
        y = x * tl.sigmoid(x * (_A + _B * x * x))
    store_operand(y, values, codes, scales, row, row * WIDTH + columns, mask)


@triton.jit
def _backward(
    grad, u, bias, u_grad, sums, rows,
    WIDTH: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    part, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first_bias = load(bias + columns, columns < WIDTH)
    if GATED:
        second_bias = load(bias + columns + WIDTH, columns < WIDTH)
    first_sum, second_sum = tl.zeros_like(first_bias), tl.zeros_like(first_bias)
    for offset in range(ROWS):
        row = part * ROWS + offset
        at, mask = row * WIDTH * (1 + GATED) + columns, below(columns, WIDTH, row < rows)
        dy, x = load(grad + row * WIDTH + columns, mask), load(u + at, mask) + first_bias
        if GATED:
            s = tl.sigmoid(x)
            second_sum += dy * x * s
            tl.store(u_grad + at + WIDTH, dy * x * s, mask)
            dx = dy * (load(u + at + WIDTH, mask) + second_bias) * s * (1 + x * (1 - s))
        else:
            s = tl.sigmoid(x * (_A + _B * x * x))
            dx = dy * s * (1 + x * (1 - s) * (_A + 3 * _B * x * x))
        first_sum += dx
        tl.store(u_grad + at, dx, mask)
    sums += part * WIDTH * (1 + GATED) + columns
    tl.store(sums, first_sum, columns < WIDTH)
    if GATED:
        tl.store(sums + WIDTH, second_sum, columns < WIDTH)
