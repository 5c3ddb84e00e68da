"""Runs a frozen autoencoder: 8-bit pixels to normalised latents, and back."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from dit.components import Choice
from dit.errors import WeightsError
from dit.execution import Execution
from dit.kernels.float32 import exact_float32
from dit.kernels.winograd import use_winograd
from dit.models.autoencoder import autoencoder_of
from dit.models.vae_blocks import fuse_norms, mix_precision
from dit.weights.native import ByChannel


class Pending(NamedTuple):
    """Work that a GPU may still be doing, on a stream of its own. Any thread may ask for the result, on the CPU."""

    result: Callable[[], Tensor]


def vae_gflops(half: Literal["encoder", "decoder"], size: int) -> float:
    """These are Stable Diffusion's. They stand in for any autoencoder's in estimates."""
    return {"encoder": 136, "decoder": 311}[half] * (size / 256) ** 2


def images_at_once(size: int, device_type: str) -> int:
    """A CPU is fastest when a layer's activations stay near its cache."""
    pixels = 256**2 * (64 if device_type == "cuda" else 1)
    return max(1, min(256, pixels // size**2))


class VAE:
    """Below fp32, it computes in fp16 on a GPU, and partly in bf16 on a CPU.

    An image that overflows fp16 is computed again in fp32. A check sets `keeps_nan`, as that would hide a fault.
    """

    def __init__(
        self,
        name: str,
        scale: ByChannel,
        device: torch.device,
        execution: Execution = Execution(),
        *,
        shift: ByChannel = 0.0,
        batch: int | None = None,
        keeps_nan: bool = False,
        choices: Mapping[str, Choice] = {},
    ) -> None:
        self.autoencoder, self.choices = autoencoder_of(name, choices), choices
        self.encoder, self.decoder = (half.eval().requires_grad_(False) for half in self.autoencoder.networks())
        self.name, self.device, self.batch, self.keeps_nan = name, device, batch, keeps_nan
        self.scale, self.shift = (torch.tensor(x, dtype=torch.float32).view(-1, 1, 1) for x in (scale, shift))
        self._on_device = (self.scale.to(device), self.shift.to(device))
        mixed = execution.precision != "fp32"
        self.dtype = torch.float16 if mixed and device.type == "cuda" else torch.float32
        for half in (self.encoder, self.decoder):
            half.to(device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
            if not self.autoencoder.has_known_blocks:
                pass
            elif mixed and device.type == "cpu":
                mix_precision(half)
            elif execution.kernels:
                fuse_norms(half)
            elif device.type == "cpu":
                use_winograd(half)
            if execution.compile and device.type == "cuda":  # a CPU's compiled group norm is slower than the plain one
                half.compile(dynamic=False)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def batch_for(self, size: int) -> int:
        return self.batch or images_at_once(size, self.device.type)

    def encode(self, pixels: Tensor) -> Pending:
        """uint8 (batch, H, W, 3) to the posterior's mean and std, (batch, 2, channel, I, I), normalised."""
        x = pixels.to(self.device).permute(0, 3, 1, 2).float() / 127.5 - 1
        output = self._start("encoder", x, x.shape[-1])

        def moments() -> Tensor:
            values, (channels, stride) = output.result(), (self.autoencoder.channels, self.autoencoder.stride)
            if values.shape[1] not in (channels, 2 * channels) or values.shape[2] * stride != x.shape[2]:
                raise WeightsError(f"{self.name} gives {tuple(values.shape[1:])}, against its `channels` and `stride`.")
            mean, *log_variance = values.split(channels, dim=1)
            std = (0.5 * log_variance[0].clamp(-30, 20)).exp() if log_variance else torch.zeros_like(mean)
            return self.scale * torch.stack([mean - self.shift, std], dim=1)

        return Pending(moments)

    def decode(self, latents: Tensor) -> Pending:
        """Normalised latents to uint8 (batch, H, W, 3), quantised as the paper's samples were."""
        (scale, shift), size = self._on_device, latents.shape[-1] * self.autoencoder.stride
        if latents.shape[1] != self.autoencoder.channels:
            raise WeightsError(f"{self.name} decodes {self.autoencoder.channels} channels, not {latents.shape[1]}.")
        output = self._start("decoder", latents.to(self.device) / scale + shift, size)
        return Pending(lambda: (127.5 * output.result() + 128).clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1))

    @torch.no_grad()
    def _start(self, half: Literal["encoder", "decoder"], x: Tensor, size: int) -> Pending:
        if self.stream:
            self.stream.wait_stream(torch.cuda.current_stream(self.device))
            x.record_stream(self.stream)
        with torch.cuda.stream(self.stream), exact_float32() if self.dtype == torch.float32 else nullcontext():
            parts = x.to(self.dtype).contiguous(memory_format=torch.channels_last).split(self.batch_for(size))
            output = torch.cat([getattr(self, half)(part) for part in parts]).to("cpu", non_blocking=True)
        copied = self.stream.record_event() if self.stream else None

        def result() -> Tensor:
            if copied:
                torch.cuda.set_device(self.device)  # a new thread starts on GPU 0, and would make a context there
                copied.synchronize()
            values = output.float()
            if (broken := ~values.isfinite().flatten(1).all(dim=1)).any() and not self.keeps_nan:
                if self.dtype == torch.float32:
                    raise WeightsError(
                        f"The {half} of {self.name} gave values that are not finite. Check the weights used."
                    )
                # The latents of a barely trained model are hundreds of times too large, and overflow fp16.
                values[broken] = self._in_float32._start(half, x[broken], size).result()
            return values

        return Pending(result)

    @cached_property
    def _in_float32(self) -> "VAE":
        return VAE(self.name, 1.0, self.device, batch=1, choices=self.choices)
