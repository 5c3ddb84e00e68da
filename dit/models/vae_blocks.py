"""Faster forms of the VAE's residual blocks, which are most of its work. They take the weights of diffusers' blocks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.kernels.group_norm import fused_added_norm


class MixedBlock(nn.Module):
    """On a CPU, this runs the two convolutions in bf16.

    The residual stream and the norms' sums stay float32.
    With everything in bf16, some images' latents move by 2%.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1, self.conv1 = block.norm1, block.conv1.bfloat16()
        self.norm2, self.conv2 = block.norm2, block.conv2.bfloat16()
        self.shortcut = block.conv_shortcut or nn.Identity()

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x), inplace=True).bfloat16())
        h = self.conv2(F.silu(self.norm2(h), inplace=True).bfloat16())
        return h.float().add_(self.shortcut(x))


class MixedDownsample(nn.Module):
    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv.bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x.bfloat16(), (0, 1, 0, 1))).float()


class FoldedUpsample(nn.Module):
    """Doubling each pixel and then a 3 x 3 convolution, as one transposed convolution with 4/9 of the work."""

    def __init__(self, conv: Any, dtype: torch.dtype) -> None:
        super().__init__()
        taps = torch.tensor([[0.0, 0, 1], [0, 1, 1], [1, 1, 0], [1, 0, 0]], device=conv.weight.device)
        folded = torch.einsum("ya,xb,oiab->ioyx", taps, taps, conv.weight.float())  # taps that fall on one pixel add up
        self.weight = nn.Buffer(folded.to(dtype).contiguous(memory_format=torch.channels_last))
        self.bias = conv.bias

    def forward(self, x: Tensor) -> Tensor:
        return F.conv_transpose2d(x.to(self.weight.dtype), self.weight, stride=2, padding=1) + self.bias.view(-1, 1, 1)


class FusedBlocks(nn.Module):
    """Consecutive blocks, in which a convolution's bias and the residual sum wait for the next norm's kernel."""

    def __init__(self, *blocks: nn.Module) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(blocks)

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        h, bias, skip = x, None, None
        for block in self.blocks:
            total, h = _norm(block.norm1, h, bias, skip)
            x = x if skip is None else total
            _, h = _norm(block.norm2, F.conv2d(h, block.conv1.weight, padding=1), block.conv1.bias, None)
            h, bias = F.conv2d(h, block.conv2.weight, padding=1), block.conv2.bias
            skip = block.conv_shortcut(x) if block.conv_shortcut else x
        assert bias is not None
        return h + bias.view(-1, 1, 1) + skip


def _norm(norm: nn.GroupNorm, x: Tensor, bias: Tensor | None, skip: Tensor | None) -> tuple[Tensor, Tensor]:
    return fused_added_norm(x, bias, skip, norm.weight, norm.bias, norm.num_groups, norm.eps)


def mix_precision(network: nn.Module) -> None:
    _replace(network, "resnets", lambda _, blocks: list(map(MixedBlock, blocks)))
    _replace(network, "downsamplers", lambda _, layers: [MixedDownsample(each.conv) for each in layers])
    _replace(network, "upsamplers", lambda _, layers: [FoldedUpsample(each.conv, torch.bfloat16) for each in layers])


def fuse_norms(network: nn.Module) -> None:
    def fused(name: str, blocks: nn.ModuleList) -> list[nn.Module]:
        """Blocks with attention between them cannot be fused with each other."""
        has_attention = hasattr(network.get_submodule(name.removesuffix(".resnets")), "attentions")
        return list(map(FusedBlocks, blocks)) if has_attention else [FusedBlocks(*blocks)]

    _replace(network, "resnets", fused)
    _replace(network, "upsamplers", lambda _, layers: [FoldedUpsample(x.conv, x.conv.weight.dtype) for x in layers])


def _replace(network: nn.Module, suffix: str, new: Callable[[str, Any], list[nn.Module]]) -> None:
    for name, module in list(network.named_modules()):
        if name.endswith(suffix) and isinstance(module, nn.ModuleList):
            network.set_submodule(name, nn.ModuleList(new(name, module)))
