"""A new block: every second one also mixes neighbouring patches in its MLP, as SANA's Mix-FFN does."""

import math

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from dit.models.blocks import AdaLNZeroBlock, BlockSpec


class ConvMLP(nn.Module):
    def __init__(self, width: int, hidden: int, kernel_size: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.conv = nn.Conv2d(hidden, hidden, kernel_size, padding="same", groups=hidden)

    def forward(self, x: Tensor) -> Tensor:
        """The tokens, (batch, token, width), are the rows of a square of patches."""
        grid = self.up(x).mT.unflatten(2, (math.isqrt(x.shape[1]), -1))
        return self.down(F.gelu(self.conv(grid)).flatten(2).mT)


class ConvBlock(AdaLNZeroBlock, name="conv"):
    class Settings(AdaLNZeroBlock.Settings):
        kernel_size: int = Field(3, ge=1)
        """Side of the depthwise convolution, in patches."""
        every: int = Field(2, ge=1)
        """One block in this many has the convolution."""

    def __init__(self, spec: BlockSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        if spec.index % settings.every == 0:
            self.mlp = ConvMLP(spec.width, 4 * spec.width, settings.kernel_size)
