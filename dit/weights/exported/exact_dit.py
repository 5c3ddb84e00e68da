"""A subclass of diffusers' DiT that matches the DiT authors' code. This file is copied into every export."""

from functools import wraps
from typing import Any

from diffusers import DiTTransformer2DModel


class ExactDiT(DiTTransformer2DModel):
    # diffusers reads the config keys from the signature of __init__.
    @wraps(DiTTransformer2DModel.__init__)  # type: ignore[misc]
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        for block in self.transformer_blocks:
            # diffusers spaces the timestep frequencies by 1/127, not 1/128, which changes the output.
            block.norm1.emb.time_proj.downscale_freq_shift = 0

    def forward(self, hidden_states: Any, timestep: Any = None, class_labels: Any = None, **options: Any) -> Any:
        # DiTPipeline always passes 1000 for the null class, whatever the number of classes.
        labels = class_labels.masked_fill(class_labels == 1000, self.config.num_embeds_ada_norm)
        return super().forward(hidden_states, timestep, labels, **options)
