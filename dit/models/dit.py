"""The diffusion transformer of Peebles and Xie, "Scalable Diffusion Models with Transformers" (arXiv 2212.09748)."""

import torch
from torch import Tensor, nn

from dit.kernels.residual_norm import modulate
from dit.models.base import Transformer
from dit.models.blocks import BLOCKS, AdaLNZeroBlock
from dit.models.config import LATENT_CHANNELS, DiTConfig
from dit.models.embeddings import Float32Linear, TimeEmbedding, from_patches, position_table, to_patches
from dit.models.layers import LayerNorm, Modulation, PlainNorm


class Head(nn.Module):
    def __init__(self, width: int, outputs: int, modulated: bool) -> None:
        super().__init__()
        self.modulated = modulated
        if modulated:
            self.modulation = Modulation(width, 2)
        self.norm = (PlainNorm if modulated else LayerNorm)(width)
        self.out = Float32Linear(width, outputs)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        return self.out(modulate(self.norm(h), *self.modulation(condition)) if self.modulated else self.norm(h))


class DiT(Transformer):
    config: DiTConfig
    positions: Tensor

    def __init__(self, config: DiTConfig) -> None:
        super().__init__()
        self.config = config
        width, patch_values = config.width, config.patch**2 * LATENT_CHANNELS
        self.patch_embedding = Float32Linear(patch_values, width)
        self.register_buffer("positions", position_table(config.latent_size // config.patch, width), persistent=False)
        self.time_embedding = TimeEmbedding(width)
        # Given a table, nn.Embedding skips an initialisation that is slow on `meta`. The last row is the null class.
        self.class_embedding = nn.Embedding.from_pretrained(torch.empty(config.classes + 1, width), freeze=False)
        block = BLOCKS[config.conditioning]
        self.blocks = nn.ModuleList(block(width, config.heads, config.dropout) for _ in range(config.depth))
        self.head = Head(width, 2 * patch_values, modulated=config.conditioning.startswith("adaln"))
        if not self.head.out.weight.is_meta:
            self._initialise()

    def forward(self, x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Latents x (batch, 4, I, I) at steps t with labels y give (batch, 8, I, I) in float32.

        Channels 0..3 are the noise estimate and 4..7 the variance value. Label `config.classes` is the null class.
        """
        config = self.config
        time, label = self.time_embedding(t), self.class_embedding(y)
        condition = time + label if self.head.modulated else torch.stack([time, label], dim=1)
        h = (self.patch_embedding(to_patches(x, config.patch)) + self.positions).to(condition.dtype)
        if config.conditioning == "in-context":
            h = torch.cat([h, condition], dim=1)
        for block in self.blocks:
            h = block(h, condition)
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
