"""Find a DINOv2 teacher, and tell its size without loading it."""

import json
from pathlib import Path
from typing import NamedTuple

from dit.errors import WeightsError
from dit.weights.hub import cached_folder, pretrained_folder

WEIGHTS_FILE = "model.safetensors"


class TeacherShape(NamedTuple):
    """The fields are those of transformers' config."""

    hidden_size: int
    num_hidden_layers: int
    mlp_ratio: float = 4
    patch_size: int = 14

    def gflops(self, patches: int) -> float:
        """Count 10^9 multiply-adds for one image."""
        width, tokens = self.hidden_size, 1 + patches
        block = tokens * ((4 + 2 * self.mlp_ratio) * width**2 + 2 * tokens * width)
        return (patches * 3 * self.patch_size**2 * width + self.num_hidden_layers * block) / 1e9


_PUBLISHED = {
    "facebook/dinov2-small": TeacherShape(384, 12),
    "facebook/dinov2-base": TeacherShape(768, 12),
    "facebook/dinov2-large": TeacherShape(1024, 24),
}


def teacher_folder(name: str) -> Path:
    return pretrained_folder(name, WEIGHTS_FILE)


def teacher_shape(name: str) -> TeacherShape:
    """The published ones need no download for this."""
    if name in _PUBLISHED and not cached_folder(name, "config.json"):
        return _PUBLISHED[name]
    file = (cached_folder(name, "config.json") or teacher_folder(name)) / "config.json"
    try:
        config = json.loads(file.read_bytes())
        if config["model_type"] == "dinov2":
            return TeacherShape(*(config[field] for field in TeacherShape._fields))
    except (ValueError, LookupError, TypeError):
        raise WeightsError(f"{file} is not the config of a DINOv2 in transformers' format.") from None
    raise WeightsError(f"{name} is a {config['model_type']} model, but a teacher must be DINOv2 without registers.")
