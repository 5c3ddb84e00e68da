import torch
import triton
import triton.language as tl
from torch import Tensor

from dit.kernels.fp8 import empty_operand
from dit.kernels.gpu.rows import ROWS_IN_A_SUM, below, dense, load, row_options, store_operand, wanted


def forward(
    h: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    gain: Tensor | None,
    shift: Tensor,
    scale: Tensor,
    eps: float,
    centred: bool,
    with_values: bool,
    with_codes: bool,
) -> tuple[Tensor, ...]:
    batch, tokens, width = h.shape
    outputs = (h.new_empty(0 if branch is None else h.shape), *empty_operand(h, width, with_values, with_codes))
    inputs, strides = (dense(h), dense(branch), gate, gain, shift, scale), _strides(gate, shift, scale)
    _forward[(batch * tokens,)](
        *inputs, *map(wanted, outputs), *strides, tokens, eps, width, centred, **row_options(width)
    )
    return outputs


def backward(
    total_grad: Tensor,
    grad: Tensor,
    total: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    gain: Tensor | None,
    scale: Tensor,
    eps: float,
    centred: bool,
) -> tuple[Tensor, ...]:
    batch, tokens, width = total.shape
    grid = (triton.cdiv(tokens, ROWS_IN_A_SUM), batch)
    h_grad, branch_grad = total.new_empty(total.shape), total.new_empty(0 if branch is None else total.shape)
    sums = total.new_empty(3, batch, grid[0], width, dtype=torch.float32)
    inputs = (*map(dense, (wanted(total_grad), grad, total, branch)), gate, gain, scale)
    sizes = (*_strides(gate, scale), sums.stride(0), tokens, eps, width, centred, ROWS_IN_A_SUM)
    _backward[grid](*inputs, h_grad, wanted(branch_grad), sums, *sizes, **row_options(width))
    return h_grad, branch_grad, sums.sum(2, keepdim=True)


def _strides(*modulations: Tensor | None) -> list[int]:
    """Return the batch strides. The modulations are slices of one wider tensor, so they are not contiguous."""
    assert all(each is None or each.stride(2) == 1 for each in modulations)
    return [0 if each is None else each.stride(0) for each in modulations]


@triton.jit
def _normalise(x, mask, eps, WIDTH: tl.constexpr, CENTRED: tl.constexpr):
    if CENTRED:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0)
    rstd = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    return x * rstd, rstd


@triton.jit
def _factor(scale, gain, columns, mask):
    factor = 1 + load(scale + columns, mask)
    if gain is not None:
        factor *= load(gain + columns, mask)
    return factor


@triton.jit
def _forward(
    h, branch, gate, gain, shift, scale, total, values, codes, scales,
    gate_stride, shift_stride, scale_stride, tokens, eps,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    example, at, mask = tl.program_id(0) // tokens, row * WIDTH + columns, columns < WIDTH
    x = load(h + at, mask)
    if branch is not None:
        x += load(gate + example * gate_stride + columns, mask) * load(branch + at, mask)
        tl.store(total + at, x, mask)
    normal, _ = _normalise(x, mask, eps, WIDTH, CENTRED)
    factor = _factor(scale + example * scale_stride, gain, columns, mask)
    y = normal * factor + load(shift + example * shift_stride + columns, mask)
    store_operand(y, values, codes, scales, row, at, mask)


@triton.jit
def _backward(
    total_grad, grad, total, branch, gate, gain, scale, h_grad, branch_grad, sums,
    gate_stride, scale_stride, sums_stride, tokens, eps,
    WIDTH: tl.constexpr, CENTRED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    part, example, columns = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)
    factor = _factor(scale + example * scale_stride, gain, columns, columns < WIDTH)
    if branch is not None:
        gate_values = load(gate + example * gate_stride + columns, columns < WIDTH)
    shift_sum, factor_sum, gate_sum = tl.zeros_like(factor), tl.zeros_like(factor), tl.zeros_like(factor)
    for offset in range(ROWS):
        token = part * ROWS + offset
        at, mask = (example * tokens + token) * WIDTH + columns, below(columns, WIDTH, token < tokens)
        dy = load(grad + at, mask)
        normal, rstd = _normalise(load(total + at, mask), mask, eps, WIDTH, CENTRED)
        shift_sum += dy
        factor_sum += dy * normal
        dn = dy * factor
        dx = dn - normal * (tl.sum(dn * normal) / WIDTH)
        if CENTRED:
            dx -= tl.sum(dn) / WIDTH
        dx *= rstd
        if branch is not None:
            dx += load(total_grad + at, mask)
            gate_sum += dx * load(branch + at, mask)
            tl.store(branch_grad + at, dx * gate_values, mask)
        tl.store(h_grad + at, dx, mask)
    sums += (example * tl.num_programs(0) + part) * WIDTH + columns
    tl.store(sums, shift_sum, columns < WIDTH)
    tl.store(sums + sums_stride, factor_sum, columns < WIDTH)
    tl.store(sums + 2 * sums_stride, gate_sum, columns < WIDTH)
