"""The shape of a DiT, and what one forward pass through it costs."""

from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

LATENT_CHANNELS = 4
PIXELS_PER_LATENT = 8
TIME_FEATURES = 256
MLP_RATIO = 4

Conditioning = Literal["adaln-zero", "adaln", "cross-attention", "in-context"]


class Size(NamedTuple):
    depth: int
    width: int
    heads: int


SIZES = {"S": Size(12, 384, 6), "B": Size(12, 768, 12), "L": Size(24, 1024, 16), "XL": Size(28, 1152, 16)}
PAPER_MODELS = {
    f"{name}/{patch}": {**size._asdict(), "patch": patch} for name, size in SIZES.items() for patch in (2, 4, 8)
}


def mlp_width(width: int, gated: bool) -> int:
    """SwiGLU has three matrices for two, so it takes two thirds of the width, to the nearest multiple of 16."""
    return 16 * max(1, round(MLP_RATIO * width / 24)) if gated else MLP_RATIO * width


class DiTConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    depth: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    patch: PositiveInt
    latent_size: PositiveInt = 32
    classes: PositiveInt = 1000
    conditioning: Conditioning = "adaln-zero"
    dropout: float = Field(0.0, ge=0, lt=1)

    @model_validator(mode="after")
    def _check_divisibility(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        if self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4, for the position table")
        if self.latent_size % self.patch:
            raise ValueError(f"patch {self.patch} must divide the latent side, {self.latent_size} (image size / 8)")
        return self

    @property
    def image_size(self) -> int:
        return self.latent_size * PIXELS_PER_LATENT

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return (LATENT_CHANNELS, self.latent_size, self.latent_size)

    @property
    def patches(self) -> int:
        return (self.latent_size // self.patch) ** 2

    @property
    def tokens(self) -> int:
        return self.patches + (2 if self.conditioning == "in-context" else 0)

    @property
    def gflops(self) -> float:
        """10^9 multiply-adds in one forward pass, as the paper counts: linear layers and the attention products."""
        d, n = self.width, self.tokens
        block = n * (4 + 2 * MLP_RATIO) * d * d + 2 * n * n * d
        block += {
            "adaln-zero": 6 * d * d,
            "adaln": 4 * d * d,
            "cross-attention": (2 * n + 4) * d * d + 4 * n * d,
            "in-context": 0,
        }[self.conditioning]
        patch_values = self.patch**2 * LATENT_CHANNELS
        embeddings = self.patches * patch_values * d + TIME_FEATURES * d + d * d
        head = self.patches * d * 2 * patch_values + (2 * d * d if self.conditioning.startswith("adaln") else 0)
        return (self.depth * block + embeddings + head) / 1e9

    @property
    def parameters(self) -> int:
        d, patch_values = self.width, self.patch**2 * LATENT_CHANNELS
        linear, norm = d * d + d, 2 * d
        block = 4 * linear + 2 * MLP_RATIO * d * d + (MLP_RATIO + 1) * d
        block += {
            "adaln-zero": 6 * linear,
            "adaln": 4 * linear,
            "cross-attention": 4 * linear + 3 * norm,
            "in-context": 2 * norm,
        }[self.conditioning]
        embeddings = (patch_values + 1) * d + (TIME_FEATURES + 1) * d + linear + (self.classes + 1) * d
        head = 2 * patch_values * (d + 1) + (2 * linear if self.conditioning.startswith("adaln") else norm)
        return self.depth * block + embeddings + head

    @property
    def activations(self) -> int:
        """An upper bound on the values that one example keeps for the backward pass."""
        per_token = 22 + (5 if self.conditioning == "cross-attention" else 0) + (3 if self.dropout else 0)
        return (self.depth + 1) * per_token * self.tokens * self.width
