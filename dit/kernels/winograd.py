"""Winograd 3 x 3 convolution for float32 on a CPU. Lavin and Gray's F(4 x 4, 3 x 3) needs 1/4 of the multiplies."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_MIN_CHANNELS = 128  # with fewer channels, the transforms cost more than they save
_TILES_AT_ONCE = 256
_B = torch.tensor(
    [
        [4.0, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_G = torch.tensor([[6.0, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_A = torch.tensor([[1.0, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
_INPUT, _FILTER, _OUTPUT = (torch.kron(matrix, matrix) for matrix in (_B, _G, _A))


class WinogradConv(nn.Module):
    """Each 6 x 6 tile d of the input gives 4 x 4 outputs, A [(G g G^T) * (B d B^T)] A^T, summed over the channels."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    @cached_property
    def _filters(self) -> Tensor:
        """Transform the weights to (36, in, out). That takes 4x the memory, so it is skipped for layers never run."""
        return torch.tensordot(_FILTER, self.conv.weight.permute(2, 3, 1, 0).flatten(0, 1), dims=1)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        if height % 4 or width % 4:
            return self.conv(x)
        parts = x.permute(0, 2, 3, 1).split(max(1, 16 * _TILES_AT_ONCE // (height * width)))
        return torch.cat(list(map(self._convolve, parts))).add_(self.conv.bias).permute(0, 3, 1, 2)  # type: ignore[arg-type]

    def _convolve(self, x: Tensor) -> Tensor:
        batch, height, width, channels = x.shape
        tiles = F.pad(x, (0, 0, 1, 1, 1, 1)).unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = torch.bmm((_INPUT @ tiles).view(36, -1, channels), self._filters)
        outputs = (_OUTPUT @ products.view(36, -1)).view(4, 4, batch, height // 4, width // 4, -1)
        return outputs.permute(2, 3, 0, 4, 1, 5).reshape(batch, height, width, -1)


def use_winograd(network: nn.Module) -> None:
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Conv2d) and _suits(layer):
            network.set_submodule(name, WinogradConv(layer))


def _suits(conv: nn.Conv2d) -> bool:
    is_wide = min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
    return is_wide and (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))
