"""DINOv2 features, for the Fréchet distance of Stein et al. (2023)."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dit.kernels.float32 import ConvolvedLinear
from dit.weights.hub import pretrained_folder

MODELS = {"dinov2": ("facebook/dinov2-large", 1024), "dinov2-small": ("facebook/dinov2-small", 384)}
"""The Hub name and feature width of each model."""
WEIGHTS_FILE = "model.safetensors"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def fetch_weights(name: str) -> Path:
    return pretrained_folder(name, WEIGHTS_FILE) / WEIGHTS_FILE


def resize(pixels: np.ndarray) -> np.ndarray:
    """Resize the whole image to 224 x 224 with Pillow's bicubic filter, without cropping."""
    return np.asarray(Image.fromarray(pixels).resize((224, 224), Image.Resampling.BICUBIC))


class DINOv2(nn.Module):
    """Maps uint8 images (batch, 224, 224, 3) to the class token after the final norm."""

    def __init__(self, weights: Path) -> None:
        from transformers import Dinov2Model
        from transformers.utils.logging import disable_progress_bar

        super().__init__()
        disable_progress_bar()
        self.network = Dinov2Model.from_pretrained(weights.parent, dtype=torch.float32)
        for name, layer in list(self.network.named_modules()):
            if isinstance(layer, nn.Linear):
                self.network.set_submodule(name, ConvolvedLinear(layer))
        self.mean = nn.Buffer(torch.tensor(MEAN))
        self.std = nn.Buffer(torch.tensor(STD))

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        x = (pixels / 255 - self.mean) / self.std
        return {"pooled": self.network(x.permute(0, 3, 1, 2)).pooler_output}
