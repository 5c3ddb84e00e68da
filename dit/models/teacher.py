"""The frozen DINOv2 whose features of the clean image a DiT is aligned with."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.execution import Execution
from dit.metrics.dinov2 import MEAN, STD
from dit.weights.teachers import teacher_folder


class Teacher(nn.Module):
    """Maps uint8 crops (batch, H, W, 3) to float32 (batch, 1 + side^2, width): the class token, then each patch's.

    A crop is resized so that the teacher's patches are the DiT's, which at 256 px and a side of 16 gives 224 px.
    """

    def __init__(self, name: str, side: int, device: torch.device, execution: Execution = Execution()) -> None:
        from transformers import Dinov2Model
        from transformers.utils.logging import disable_progress_bar

        super().__init__()
        disable_progress_bar()
        self.network = Dinov2Model.from_pretrained(teacher_folder(name), dtype=torch.float32).requires_grad_(False)
        self.size, self.dtype = side * self.network.config.patch_size, execution.dtype
        self.mean, self.std = (nn.Buffer(torch.tensor(x).view(3, 1, 1)) for x in (MEAN, STD))

        # transformers would resample the position table in every call, unless it already has the right size.
        embeddings = self.network.embeddings
        tokens = torch.empty(1, 1 + side**2, self.network.config.hidden_size)
        embeddings.position_embeddings.data = embeddings.interpolate_pos_encoding(tokens, self.size, self.size)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.to(self.dtype)
        self.eval().to(device)
        if execution.compile:
            for block in self.network.encoder.layer:
                block.compile(dynamic=False)

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.permute(0, 3, 1, 2) / 255 - self.mean) / self.std
        x = F.interpolate(
            x, self.size, mode="bicubic"
        )  # As in REPA, it comes after normalising and does not antialias.
        # Autocast keeps the residual stream in float32, where DINOv2 has a few very large values.
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            return self.network(x).last_hidden_state.float()
