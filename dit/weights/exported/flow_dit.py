"""A DiT that was trained by flow matching, for inference with PyTorch and diffusers alone."""

from types import SimpleNamespace
from typing import Any

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn
from torch.nn import functional as F


def _frequencies(count: int) -> Tensor:
    return 10000 ** -(torch.arange(count, dtype=torch.float64, device="cpu") / count)


def _angles(side: int, count: int) -> tuple[Tensor, Tensor]:
    """Return each patch's row and column, times `count` frequencies."""
    line = torch.outer(torch.arange(side, device="cpu"), _frequencies(count))
    return line.repeat_interleave(side, dim=0), line.repeat(side, 1)


def _norm(config: Any, *, affine: bool = False) -> nn.Module:
    return nn.RMSNorm(config.width, 1e-6) if config.rms_norm else nn.LayerNorm(config.width, 1e-6, affine)


def _group(**parts: nn.Module) -> Any:
    return nn.ModuleDict(parts)


class Block(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        self.heads, self.swiglu, width = config.heads, config.swiglu, config.width
        hidden = 16 * max(1, round(width / 6)) if config.swiglu else 4 * width
        self.modulation = nn.Linear(width, 6 * width)
        self.attention_norm, self.mlp_norm = _norm(config), _norm(config)
        self.attention = _group(qkv=nn.Linear(width, 3 * width), out=nn.Linear(width, width))
        for name in ("query_norm", "key_norm"):
            self.attention[name] = nn.RMSNorm(width // config.heads, 1e-6) if config.qk_norm else nn.Identity()
        self.mlp = _group(up=nn.Linear(width, (1 + config.swiglu) * hidden), down=nn.Linear(hidden, width))
        self.first_values_share = nn.Parameter(torch.zeros(1)) if config.value_residual and index else None

    def forward(self, h: Tensor, condition: Tensor, angles: Tensor | None, first_values: Any) -> tuple[Tensor, Tensor]:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(F.silu(condition))[:, None].chunk(6, dim=2)
        qkv = self.attention.qkv(self.attention_norm(h) * (1 + scale1) + shift1)
        query, key, value = qkv.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key = self.attention.query_norm(query), self.attention.key_norm(key)
        if angles is not None:
            query, key = (_rotate(x, angles) for x in (query, key))
        if self.first_values_share is not None:
            value = value.lerp(first_values, self.first_values_share)
        h = h + gate1 * self.attention.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        up = self.mlp.up(self.mlp_norm(h) * (1 + scale2) + shift2)
        hidden = (
            F.silu(up.chunk(2, dim=2)[0]) * up.chunk(2, dim=2)[1] if self.swiglu else F.gelu(up, approximate="tanh")
        )
        return h + gate2 * self.mlp.down(hidden), value if first_values is None else first_values


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class FlowDiT(ModelMixin, ConfigMixin):
    config: Any

    @register_to_config
    def __init__(
        self,
        depth: int,
        width: int,
        heads: int,
        patch: int,
        latent_size: int,
        channels: int,
        classes: int,
        swiglu: bool,
        rms_norm: bool,
        qk_norm: bool,
        rotary: bool,
        value_residual: bool,
        has_sprint: bool,
        dense_blocks: int,
        has_class_token: bool,
        teacher_width: int,
        time_shift: float,
        latent_scale: Any,
        latent_shift: Any,
    ) -> None:
        super().__init__()
        config = SimpleNamespace(**locals())
        self.patch_embedding = nn.Linear(patch**2 * channels, width)
        self.time_embedding = _group(up=nn.Linear(256, width), out=nn.Linear(width, width))
        self.class_embedding = nn.Embedding(classes + 1, width)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(depth))
        self.head = _group(
            modulation=nn.Linear(width, 2 * width), norm=_norm(config), out=nn.Linear(width, patch**2 * channels)
        )
        if has_sprint:
            self.sprint = _group(fusion=nn.Linear(2 * width, width))
            self.sprint.mask = nn.Parameter(torch.zeros(width))
        if has_class_token:
            ends = {"embedding": nn.Linear(teacher_width, width), "out": nn.Linear(width, teacher_width)}
            self.class_token = _group(norm=_norm(config, affine=True), **ends)

        # These are no buffers, so that they stay float32 whatever type the weights are given.
        row, column = _angles(latent_size // patch, width // 4)
        self.positions = torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1).float()
        angles = torch.cat(_angles(latent_size // patch, max(1, width // heads // 4)), dim=1).float()
        self.angles = F.pad(angles, (0, 0, int(has_class_token), 0)) if rotary else None
        self.time_frequencies = _frequencies(128).float()

    def forward(
        self, x: Tensor, s: Tensor, y: Tensor, class_token: Tensor | None = None, path_drop: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """Return the velocities of the latents x and of the class token. s runs from noise at 0 to the data at 1."""
        config, dtype, patch = self.config, self.dtype, self.config.patch
        phases = s.float()[:, None] * self.time_frequencies.to(x.device)
        time = self.time_embedding.up(torch.cat([phases.cos(), phases.sin()], dim=1).to(dtype))
        condition = self.time_embedding.out(F.silu(time)) + self.class_embedding(y)
        patches = F.pixel_unshuffle(x, patch).flatten(2).mT.to(dtype)
        h = (self.patch_embedding(patches) + self.positions.to(x.device)).to(dtype)
        if class_token is not None:
            h = torch.cat([self.class_token.norm(self.class_token.embedding(class_token.to(dtype)))[:, None], h], dim=1)

        angles, first_values = None if self.angles is None else self.angles.to(x.device), None
        middle = range(config.dense_blocks, config.depth - config.dense_blocks) if config.has_sprint else range(0)
        for index, block in enumerate(self.blocks):
            if index == middle.start:
                shallow = h
            if middle and index == middle.stop:
                deep = self.sprint.mask.expand_as(h) if path_drop else h
                h = self.sprint.fusion(torch.cat([shallow, deep], dim=2))
            if not (path_drop and index in middle):
                h, first_values = block(h, condition, angles, first_values)

        shift, scale = self.head.modulation(F.silu(condition))[:, None].chunk(2, dim=2)
        h = self.head.norm(h) * (1 + scale) + shift
        values = self.head.out(h[:, int(config.has_class_token) :]).unflatten(2, (patch**2, -1)).permute(0, 3, 2, 1)
        image = F.pixel_shuffle(values.reshape(len(x), -1, *[x.shape[2] // patch] * 2), patch)
        return image.float(), None if class_token is None else self.class_token.out(h[:, 0]).float()
