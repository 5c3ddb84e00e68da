"""The diffusion transformer of Peebles and Xie, "Scalable Diffusion Models with Transformers" (arXiv 2212.09748)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dit.components import find
from dit.kernels.fusion import fused
from dit.kernels.residual_norm import modulate
from dit.models.base import Transformer
from dit.models.blocks import Block, BlockSpec
from dit.models.config import DiTConfig, Routing
from dit.models.embeddings import Float32Linear, TimeEmbedding, from_patches, position_table, rotation_2d, to_patches
from dit.models.layers import LayerNorm, Modulation, PlainNorm, RMSNorm
from dit.models.routing import Route, Sprint, Stream, tread
from dit.models.value_residual import value_residual_blocks
from dit.objectives.base import Objective
from dit.randomness import RowRandom


class Head(nn.Module):
    def __init__(self, width: int, outputs: int, modulated: bool, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.modulated = modulated
        if modulated:
            self.modulation = Modulation(width, 2)
        self.norm = (norm if modulated else LayerNorm)(width)
        self.out = Float32Linear(width, outputs)

    def forward(self, h: Tensor, condition: Tensor) -> Tensor:
        return self.out(self.normalise(h, condition))

    def normalise(self, h: Tensor, condition: Tensor) -> Tensor:
        return modulate(self.norm(h), *self.modulation(condition)) if self.modulated else self.norm(h)


class ClassToken(nn.Module):
    """The ends of the network for REG's extra token, which comes first."""

    def __init__(self, features: int, width: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.embedding, self.norm, self.out = nn.Linear(features, width), norm(width), Float32Linear(width, features)

    def prepend(self, token: Tensor, h: Tensor) -> Tensor:
        return torch.cat([self.norm(self.embedding(token.to(h.dtype)))[:, None], h], dim=1)


class DiT(Transformer, name="dit"):
    config: DiTConfig
    positions: Tensor
    rotation: Tensor | None

    def __init__(self, config: DiTConfig, settings: Any = None) -> None:
        super().__init__(config, settings)
        width, side = config.width, config.latent_size // config.patch
        self.patch_embedding = Float32Linear(config.patch**2 * config.channels, width)
        self.register_buffer("positions", position_table(side, width), persistent=False)
        rotation = rotation_2d(side, width // config.heads, config.class_token) if config.rotary else None
        self.register_buffer("rotation", rotation, persistent=False)
        self.time_embedding = TimeEmbedding(width)
        # Given a table, nn.Embedding skips an initialisation that is slow on `meta`. The last row is the null class.
        self.class_embedding = nn.Embedding.from_pretrained(torch.empty(config.classes + 1, width), freeze=False)
        norm = RMSNorm if config.rms_norm else PlainNorm
        spec = BlockSpec(width, config.heads, config.dropout, norm, qk_norm=config.qk_norm, swiglu=config.swiglu)
        if config.value_residual:
            self.blocks = value_residual_blocks(spec, config.depth)
        else:
            self.blocks = self.make_blocks(config.conditioning, spec)
        channels = config.channels * find(Objective, config.objective, config.components).outputs_per_channel
        self.head = Head(width, config.patch**2 * channels, config.conditioning.startswith("adaln"), norm)
        if config.sprint:
            self.sprint = Sprint(width, config.middle_blocks)
        if config.class_token:
            self.class_token = ClassToken(config.teacher_width, width, RMSNorm if config.rms_norm else LayerNorm)
        if not self.head.out.weight.is_meta:
            self._initialise()

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor,
        route: Route | None = None,
        path_drop: Tensor | bool = False,
        class_token: Tensor | None = None,
    ) -> Any:
        """Latents x (batch, 4, I, I) at steps t with labels y give (batch, 8, I, I) in float32.

        Channels 0..3 are the noise estimate and 4..7 the variance value. Label `config.classes` is the null class.
        Under flow matching t is the time s in [0, 1], and there are 4 channels: the velocity.
        A model with a class token takes the noisy one, (batch, features), and returns both velocities.
        """
        config, blocks = self.config, list(self.blocks)
        if config.class_token != (class_token is not None):
            raise TypeError(f"This model takes {'a' if config.class_token else 'no'} `class_token`.")
        stream = Stream(*self._embed(x, t, self.class_embedding(y), class_token), rotation=self.rotation)
        if config.sprint:
            stream = self.sprint(blocks, stream, route, path_drop)
        else:
            stream = tread(blocks, stream, route) if route else stream.through(blocks)
        return self._predict(stream.h, stream.condition)

    @fused
    def _embed(self, x: Tensor, t: Tensor, label: Tensor, class_token: Tensor | None) -> tuple[Tensor, Tensor]:
        config, time = self.config, self.time_embedding(t)
        condition = time + label if self.head.modulated else torch.stack([time, label], dim=1)
        h = (self.patch_embedding(to_patches(x, config.patch)) + self.positions).to(condition.dtype)
        if config.conditioning == "in-context":
            h = torch.cat([h, condition], dim=1)
        return h if class_token is None else self.class_token.prepend(class_token, h), condition

    @fused
    def _predict(self, h: Tensor, condition: Tensor) -> Any:
        config = self.config
        patches = h.narrow(1, int(config.class_token), config.patches)
        image = from_patches(self.head(patches, condition), config.patch, config.latent_size)
        if not config.class_token:
            return image
        return image, self.class_token.out(self.head.normalise(h[:, :1], condition)[:, 0])

    def training_options(self, random: RowRandom, routing: Routing | None) -> dict[str, Any]:
        config = self.config
        options: dict[str, Any] = {"route": Route.draw(routing, config.tokens, random)} if routing else {}
        return options | ({"path_drop": random.uniform("path drop") < config.path_drop} if config.sprint else {})

    def example_pass(self, routing: Routing | None = None, **options: Any) -> None:
        data = {name: x.to(self.positions.device) for name, x in self.blank_data(1).items()}
        if routing:
            options["route"] = Route(routing.blocks, data["labels"].new_zeros(1, routing.kept))
        if self.config.class_token:
            options["class_token"] = data["features"][:, 0]
        self(data["latents"], data["labels"], data["labels"], **options)

    def blank_data(self, rows: int) -> dict[str, Tensor]:
        config, labels = self.config, torch.zeros(rows, dtype=torch.int64)
        data = {"latents": torch.zeros(rows, *config.latent_shape), "labels": labels, "conditions": labels}
        if config.teacher_width:
            data["pixels"] = torch.zeros(rows, config.image_size, config.image_size, 3, dtype=torch.uint8)
            data["features"] = torch.zeros(rows, 1 + config.patches, config.teacher_width)
        return data

    def _initialise(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        for embedding in (self.class_embedding, self.time_embedding.up, self.time_embedding.out):
            nn.init.normal_(embedding.weight, std=0.02)
        for layer in self.modules():
            if isinstance(layer, Block):
                layer.init_weights()
        outputs = [*self.head.children(), *([self.class_token.out] if self.config.class_token else [])]
        for layer in outputs:  # The output starts at 0.
            if isinstance(layer, nn.Linear):
                nn.init.zeros_(layer.weight)
