"""The frozen Stable Diffusion VAE: 8-bit pixels to scaled latents, and back."""

from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.errors import WeightsError
from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.weights.hub import pretrained_folder


def vae_folder(name: str) -> Path:
    return pretrained_folder(name, "diffusion_pytorch_model.safetensors")


class VAE:
    """With `mixed`, it computes in fp16 on a GPU, and partly in bf16 on a CPU."""

    def __init__(
        self, name: str, scale: float, device: torch.device, *, mixed: bool, compile: bool, batch: int | None = None
    ) -> None:
        from diffusers import AutoencoderKL  # takes seconds, so only a stage with work to do pays for it

        network = AutoencoderKL.from_pretrained(vae_folder(name), low_cpu_mem_usage=False).eval().requires_grad_(False)
        reduction = 2 ** (len(network.config.block_out_channels) - 1)
        if (network.config.latent_channels, reduction) != (LATENT_CHANNELS, PIXELS_PER_LATENT):
            raise WeightsError(f"{name} is not a Stable Diffusion VAE: those give 4 channels at 1/8 of the size.")
        self.name, self.scale, self.device, self.batch = name, scale, device, batch
        self.dtype = torch.float16 if mixed and device.type == "cuda" else torch.float32
        self.encoder = nn.Sequential(network.encoder, network.quant_conv)
        self.decoder = nn.Sequential(network.post_quant_conv, network.decoder)
        for half in (self.encoder, self.decoder):
            half.to(device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            if mixed and device.type == "cpu":
                _lower_residual_branches(half)
            if compile:
                half.compile(dynamic=False)

    def batch_for(self, size: int) -> int:
        """Images in one call. A CPU is fastest when a layer's activations stay near its cache."""
        pixels = 256**2 * (64 if self.device.type == "cuda" else 1)
        return self.batch or max(1, min(256, pixels // size**2))

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 (batch, H, W, 3) to the posterior's mean and std, (batch, 2, 4, H/8, W/8), both times the scale."""
        x = pixels.to(self.device).permute(0, 3, 1, 2).float() / 127.5 - 1
        mean, log_variance = self._run("encoder", x, x.shape[-1]).chunk(2, dim=1)
        return self.scale * torch.stack([mean, (0.5 * log_variance.clamp(-30, 20)).exp()], dim=1)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        """Scaled latents (batch, 4, I, I) to uint8 (batch, 8 I, 8 I, 3), quantised as the paper's samples were."""
        x = self._run("decoder", latents.to(self.device) / self.scale, latents.shape[-1] * PIXELS_PER_LATENT)
        return (127.5 * x + 128).clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)

    def _run(self, half: Literal["encoder", "decoder"], x: Tensor, size: int) -> Tensor:
        parts = x.to(self.dtype).contiguous(memory_format=torch.channels_last).split(self.batch_for(size))
        result = torch.cat([getattr(self, half)(part) for part in parts]).float()
        broken = ~result.isfinite().flatten(1).all(dim=1)
        if broken.any():
            if self.dtype == torch.float32:
                raise WeightsError(
                    f"The {half} of {self.name} gave values that are not finite. Check the weights used."
                )
            # The latents of a barely trained model are hundreds of times too large, and overflow fp16.
            result[broken] = self._in_float32._run(half, x[broken], size)
        return result

    @cached_property
    def _in_float32(self) -> "VAE":
        return VAE(self.name, self.scale, self.device, mixed=False, compile=False, batch=1)


class _MixedResidualBlock(nn.Module):
    """A diffusers ResNet block whose two convolutions, most of the VAE's work, run in bf16.

    The residual stream and the norms stay float32. With everything in bf16, some images' latents move by 2%.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.norm1, self.conv1 = block.norm1, block.conv1.bfloat16()
        self.norm2, self.conv2 = block.norm2, block.conv2.bfloat16()
        self.shortcut = block.conv_shortcut or nn.Identity()

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x), inplace=True).bfloat16())
        h = self.conv2(F.silu(self.norm2(h.float()), inplace=True).bfloat16())
        return h.float().add_(self.shortcut(x))


def _lower_residual_branches(network: nn.Module) -> None:
    for name, module in list(network.named_modules()):
        if name.endswith("resnets") and isinstance(module, nn.ModuleList):
            network.set_submodule(name, nn.ModuleList(map(_MixedResidualBlock, module)))
