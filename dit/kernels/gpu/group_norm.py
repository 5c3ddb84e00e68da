"""Group norm in two passes. The first adds the inputs and sums the statistics; the second normalises and activates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dit.kernels.gpu.rows import load

_TILE, _TILES_IN_A_SUM = 4096, 16


def added_norm(
    x: Tensor, bias: Tensor | None, skip: Tensor | None, gain: Tensor, shift: Tensor, groups: int, eps: float
) -> tuple[Tensor, Tensor]:
    x, (batch, channels), pixels = x.contiguous(memory_format=torch.channels_last), x.shape[:2], x.shape[2:].numel()
    y = None if skip is None else torch.empty_like(x)
    skip = None if skip is None else skip.contiguous(memory_format=torch.channels_last)
    block = triton.next_power_of_2(channels)
    tile = {"CHANNELS": channels, "BLOCK": block, "PIXELS": max(1, _TILE // block), "num_warps": 8}
    tiles = triton.cdiv(pixels, tile["PIXELS"])

    grid = (triton.cdiv(tiles, _TILES_IN_A_SUM), batch)
    sums = x.new_empty(batch, grid[0], 2, channels, dtype=torch.float32)
    _add_and_sum[grid](x, bias, skip, y, sums, pixels, TILES=_TILES_IN_A_SUM, **tile)
    mean, square = (sums.sum(1, dtype=torch.float64).view(batch, 2, groups, -1).mean(3) / pixels).unbind(1)
    statistics = torch.stack([mean, ((square - mean**2).clamp(min=0) + eps).rsqrt()], dim=2).float()

    normed, source = torch.empty_like(x), (x, bias) if y is None else (y, None)
    _norm_and_silu[(tiles, batch)](*source, statistics, gain, shift, normed, pixels, GROUPS=groups, **tile)
    return x.new_empty(0) if y is None else y, normed


@triton.jit
def _biased(x, bias, tile, pixels, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr):
    """Load a (pixel, channel) tile of this program's image and add the bias. Return it, its offsets and its mask."""
    channels, pixel = tl.arange(0, BLOCK)[None, :], tile * PIXELS + tl.arange(0, PIXELS)[:, None]
    at = (tl.program_id(1).to(tl.int64) * pixels + pixel) * CHANNELS + channels
    mask = (pixel < pixels) & (channels < CHANNELS)
    values = load(x + at, mask)
    if bias is not None:
        values += load(bias + channels, channels < CHANNELS)
    return values, at, mask


@triton.jit
def _add_and_sum(
    x, bias, skip, y, sums, pixels,
    TILES: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    total, squares = tl.zeros((PIXELS, BLOCK), tl.float32), tl.zeros((PIXELS, BLOCK), tl.float32)
    for offset in range(TILES):
        values, at, mask = _biased(x, bias, tl.program_id(0) * TILES + offset, pixels, CHANNELS, BLOCK, PIXELS)
        if skip is not None:
            values += load(skip + at, mask)
            tl.store(y + at, values, mask)
        values = tl.where(mask, values, 0)
        total, squares = total + values, squares + values * values
    channels = tl.arange(0, BLOCK)
    sums += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 2 * CHANNELS + channels
    tl.store(sums, tl.sum(total, 0), channels < CHANNELS)
    tl.store(sums + CHANNELS, tl.sum(squares, 0), channels < CHANNELS)


@triton.jit
def _norm_and_silu(
    x, bias, statistics, gain, shift, normed, pixels,
    GROUPS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    values, at, mask = _biased(x, bias, tl.program_id(0), pixels, CHANNELS, BLOCK, PIXELS)
    channels = tl.arange(0, BLOCK)[None, :]
    real, group = channels < CHANNELS, statistics + 2 * (tl.program_id(1) * GROUPS + channels // (CHANNELS // GROUPS))
    values = (values - load(group, real)) * load(group + 1, real) * load(gain + channels, real) + load(
        shift + channels, real
    )
    tl.store(normed + at, values * tl.sigmoid(values), mask)
