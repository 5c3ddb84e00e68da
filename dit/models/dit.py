"""The diffusion transformer of Peebles and Xie, "Scalable Diffusion Models with Transformers" (arXiv 2212.09748)."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from dit.kernels.residual_norm import modulate
from dit.models.base import Transformer
from dit.models.blocks import BLOCKS, AdaLNZeroBlock, Style
from dit.models.config import LATENT_CHANNELS, DiTConfig
from dit.models.embeddings import Float32Linear, TimeEmbedding, from_patches, position_table, rotation_2d, to_patches
from dit.models.layers import LayerNorm, Modulation, PlainNorm, RMSNorm
from dit.models.routing import Route, through


class Head(nn.Module):
    def __init__(self, width: int, outputs: int, modulated: bool, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.modulated = modulated
        if modulated:
            self.modulation = Modulation(width, 2)
        self.norm = (norm if modulated else LayerNorm)(width)
        self.out = Float32Linear(width, outputs)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        return self.out(modulate(self.norm(h), *self.modulation(condition)) if self.modulated else self.norm(h))


class DiT(Transformer):
    config: DiTConfig
    positions: Tensor
    rotation: Tensor | None

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config = config
        width, side = config.width, config.latent_size // config.patch
        self.patch_embedding = Float32Linear(config.patch**2 * LATENT_CHANNELS, width)
        self.register_buffer("positions", position_table(side, width), persistent=False)
        rotation = rotation_2d(side, width // config.heads) if config.rotary else None
        self.register_buffer("rotation", rotation, persistent=False)
        self.time_embedding = TimeEmbedding(width)
        # Given a table, nn.Embedding skips an initialisation that is slow on `meta`. The last row is the null class.
        self.class_embedding = nn.Embedding.from_pretrained(torch.empty(config.classes + 1, width), freeze=False)
        style = Style(RMSNorm if config.rms_norm else PlainNorm, qk_norm=config.qk_norm, swiglu=config.swiglu)
        block = (
            partial(AdaLNZeroBlock, style=style) if config.conditioning == "adaln-zero" else BLOCKS[config.conditioning]
        )
        self.blocks = nn.ModuleList(block(width, config.heads, config.dropout) for _ in range(config.depth))
        self.head = Head(
            width, config.patch**2 * config.output_channels, config.conditioning.startswith("adaln"), style.norm
        )
        if not self.head.out.weight.is_meta:
            self._initialise()

    def forward(self, x: Tensor, t: Tensor, y: Tensor, route: Route | None = None) -> Tensor:
        """Latents x (batch, 4, I, I) at steps t with labels y give (batch, 8, I, I) in float32.

        Channels 0..3 are the noise estimate and 4..7 the variance value. Label `config.classes` is the null class.
        Under flow matching t is the time s in [0, 1], and there are 4 channels: the velocity.
        """
        config = self.config
        time, label = self.time_embedding(t), self.class_embedding(y)
        condition = time + label if self.head.modulated else torch.stack([time, label], dim=1)
        h = (self.patch_embedding(to_patches(x, config.patch)) + self.positions).to(condition.dtype)
        if config.conditioning == "in-context":
            h = torch.cat([h, condition], dim=1)
        h = through(list(self.blocks), h, condition, self.rotation, route)
        return from_patches(self.head(h[:, : config.patches], condition), config.patch, config.latent_size)

    def _initialise(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)
        for embedding in (self.class_embedding, self.time_embedding.up, self.time_embedding.out):
            nn.init.normal_(embedding.weight, std=0.02)
        # The output starts at 0, and with closed gates every adaLN-Zero block starts as the identity.
        gates = [block.modulation for block in self.blocks if isinstance(block, AdaLNZeroBlock)]
        for layer in (*gates, *self.head.children()):
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.weight)
