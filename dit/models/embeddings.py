"""How patches, positions and timesteps enter the network."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.kernels.fusion import table
from dit.models.config import TIME_FEATURES


class Float32Linear(nn.Linear):
    """Computes in float32 whatever its weights are stored in.

    The two ends of the network are too small to cost time, and bf16 would round x_t by a fifth of the lightest noise.
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.weight.float(), None if self.bias is None else self.bias.float())


def frequencies(count: int, dtype: torch.dtype) -> Tensor:
    # The device is named so that the table is real even when the model is built on `meta`.
    return (10000 ** -(torch.arange(count, dtype=torch.float64, device="cpu") / count)).to(dtype)


def position_table(side: int, width: int) -> Tensor:
    """Fixed (side^2, width) table. The patch in row r, column c gets [sin(c w), cos(c w), sin(r w), cos(r w)]."""
    angles = torch.outer(torch.arange(side, device="cpu"), frequencies(width // 4, torch.float64))
    waves = torch.cat([angles.sin(), angles.cos()], dim=1)
    return torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, dim=0)], dim=1).float()


@table
def rotation(length: int, head_width: int, device: torch.device) -> Tensor:
    """Cosines and sines (2, length, head_width / 2) of the angles i 10000^(-2j / head_width), for rotary positions."""
    pairs, positions = (torch.arange(count, dtype=torch.float64, device=device) for count in (head_width // 2, length))
    angles = torch.outer(positions, 10000 ** (-2 * pairs / head_width))
    return torch.stack([angles.cos(), angles.sin()]).float()


def rotation_2d(side: int, head_width: int, class_token: bool = False) -> Tensor:
    """The same for a square of patches: half of a head's pairs turn with the row, and half with the column."""
    line = rotation(side, head_width // 2, torch.device("cpu"))
    square = torch.cat([line.repeat_interleave(side, dim=1), line.repeat(1, side, 1)], dim=2)
    return torch.cat([square[:, :1], square], dim=1) if class_token else square  # The first patch is not turned.


class TimeEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies(TIME_FEATURES // 2, torch.float32), persistent=False)
        self.up = nn.Linear(TIME_FEATURES, width)
        self.out = nn.Linear(width, width)

    def forward(self, t: Tensor) -> Tensor:
        angles = t.float()[:, None] * self.frequencies  # float32: bf16 cannot tell step 750 from 751
        features = torch.cat([angles.cos(), angles.sin()], dim=1)
        return self.out(F.silu(self.up(features.to(self.up.weight.dtype))))


def to_patches(x: Tensor, patch: int) -> Tensor:
    """(batch, channel, I, I) to (batch, token, values), each patch flattened as (channel, row, column)."""
    grid = x.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def from_patches(tokens: Tensor, patch: int, size: int) -> Tensor:
    """(batch, token, values) to (batch, channel, I, I). The head's values run (row, column, channel)."""
    grid = tokens.unflatten(2, (patch, patch, -1)).unflatten(1, (size // patch, -1))
    return grid.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)
