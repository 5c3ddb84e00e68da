"""Class-conditional sampling from a FlowDiT, with Euler steps."""

from itertools import pairwise
from typing import Any

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput
from diffusers.image_processor import VaeImageProcessor
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor
from torch.nn import functional as F


class FlowDiTPipeline(DiffusionPipeline):
    transformer: Any
    vae: Any

    def __init__(self, transformer: Any, vae: Any) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, vae=vae)

    @torch.no_grad()
    def __call__(
        self,
        class_labels: list[int],
        guidance_scale: float = 1.0,
        guidance_interval: tuple[float, float] = (0.0, 1.0),
        path_drop: bool = False,
        num_inference_steps: int = 50,
        generator: Any = None,
        output_type: str = "pil",
    ) -> ImagePipelineOutput:
        """Guidance is on all channels, within an interval from noise at 0 to the image at 1.

        With `path_drop`, a SPRINT model skips its middle blocks for the null class.
        """
        config, device = self.transformer.config, self._execution_device
        if not all(0 <= label < config.classes for label in class_labels):
            raise ValueError(f"The labels run from 0 to {config.classes - 1}.")
        if path_drop and not config.has_sprint:
            raise ValueError("`path_drop` needs a model that was trained with SPRINT.")
        y = torch.tensor(class_labels, device=device)
        shapes = [(config.channels, config.latent_size, config.latent_size), (config.teacher_width,)]
        state = [randn_tensor((len(y), *shape), generator, device) for shape in shapes[: 1 + config.has_class_token]]
        levels = (step / num_inference_steps for step in range(num_inference_steps + 1))
        times = [s / (config.time_shift - (config.time_shift - 1) * s) for s in levels]
        for s, later in self.progress_bar(list(pairwise(times))):
            inputs = (state[0], state[0].new_full(y.shape, s))
            velocities = self.transformer(*inputs, y, *state[1:])[: len(state)]
            if guidance_scale != 1 and guidance_interval[0] <= s <= guidance_interval[1]:
                weak = self.transformer(*inputs, torch.full_like(y, config.classes), *state[1:], path_drop=path_drop)
                velocities = [null.lerp(own, guidance_scale) for null, own in zip(weak, velocities, strict=False)]
            state = [x + (later - s) * v for x, v in zip(state, velocities, strict=True)]
        images = self._decode(state[0])
        return ImagePipelineOutput(VaeImageProcessor().postprocess(images, output_type))

    def _decode(self, latents: Tensor) -> Tensor:
        config = self.transformer.config
        scale, shift = (latents.new_tensor(x).view(-1, 1, 1) for x in (config.latent_scale, config.latent_shift))
        latents = latents / scale + shift
        if config.channels != self.vae.config.latent_channels:  # FLUX.2's are folded from 2 x 2 cells.
            latents = F.pixel_shuffle(latents, 2)
        return self.vae.decode(latents.to(self.vae.dtype)).sample.float()
