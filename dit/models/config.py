"""The shape of a DiT, and what one forward pass through it costs."""

from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

LATENT_CHANNELS = 4
PIXELS_PER_LATENT = 8
TIME_FEATURES = 256
MLP_RATIO = 4

Conditioning = Literal["adaln-zero", "adaln", "cross-attention", "in-context"]
Objective = Literal["ddpm", "flow"]
Sampler = Literal["ddpm", "ddim", "euler", "heun"]
SAMPLERS: dict[Objective, tuple[Sampler, ...]] = {"ddpm": ("ddpm", "ddim"), "flow": ("euler", "heun")}
"""The first is the default."""
BLOCK_SWITCHES = ("swiglu", "rms_norm", "qk_norm", "rotary")


class Size(NamedTuple):
    depth: int
    width: int
    heads: int


SIZES = {"S": Size(12, 384, 6), "B": Size(12, 768, 12), "L": Size(24, 1024, 16), "XL": Size(28, 1152, 16)}
PAPER_MODELS = {
    f"{name}/{patch}": {**size._asdict(), "patch": patch} for name, size in SIZES.items() for patch in (2, 4, 8)
}


class Routing(NamedTuple):
    """In training, only `kept` of each image's tokens pass through these blocks."""

    blocks: range
    kept: int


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
    objective: Objective = "ddpm"
    swiglu: bool = False
    rms_norm: bool = False
    qk_norm: bool = False
    rotary: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        if self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4, for the position table")
        if self.latent_size % self.patch:
            raise ValueError(f"patch {self.patch} must divide the latent side, {self.latent_size} (image size / 8)")
        if self.conditioning != "adaln-zero" and (on := [name for name in BLOCK_SWITCHES if getattr(self, name)]):
            raise ValueError(f"`{on[0]}` needs adaln-zero conditioning")
        if (self.rotary or self.qk_norm) and self.width % (4 * self.heads):
            raise ValueError(
                f"`rotary` and `qk_norm` need heads of a multiple of 4 features, not {self.width // self.heads}"
            )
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
    def output_channels(self) -> int:
        """DDPM's network gives a variance value beside each noise estimate."""
        return LATENT_CHANNELS * (2 if self.objective == "ddpm" else 1)

    @property
    def gflops(self) -> float:
        """10^9 multiply-adds in one forward pass, as the paper counts: linear layers and the attention products."""
        d, ends = self.width, self.patches * self.patch**2 * (LATENT_CHANNELS + self.output_channels)
        condition = TIME_FEATURES + d + (2 * d if self.conditioning.startswith("adaln") else 0)
        return (self.depth * self._block_products(self.tokens) + (ends + condition) * d) / 1e9

    def routed_gflops(self, routing: Routing) -> float:
        saved = self._block_products(self.tokens) - self._block_products(routing.kept)
        return self.gflops - len(routing.blocks) * saved / 1e9

    def _block_products(self, n: int) -> int:
        d = self.width
        conditioning = {
            "adaln-zero": 6 * d * d,
            "adaln": 4 * d * d,
            "cross-attention": (2 * n + 4) * d * d + 4 * n * d,
            "in-context": 0,
        }[self.conditioning]
        return n * d * (4 * d + (2 + self.swiglu) * mlp_width(d, self.swiglu)) + 2 * n * n * d + conditioning

    @property
    def parameters(self) -> int:
        d, hidden = self.width, mlp_width(self.width, self.swiglu)
        linear, norm, gain = d * d + d, 2 * d, d * self.rms_norm
        block = 4 * linear + (1 + self.swiglu) * hidden * (d + 1) + (hidden + 1) * d
        block += {
            "adaln-zero": 6 * linear + 2 * gain + 2 * d // self.heads * self.qk_norm,
            "adaln": 4 * linear,
            "cross-attention": 4 * linear + 3 * norm,
            "in-context": 2 * norm,
        }[self.conditioning]
        embeddings = (
            (self.patch**2 * LATENT_CHANNELS + 1) * d + (TIME_FEATURES + 1) * d + linear + (self.classes + 1) * d
        )
        head = self.patch**2 * self.output_channels * (d + 1)
        head += 2 * linear + gain if self.conditioning.startswith("adaln") else norm
        return self.depth * block + embeddings + head

    @property
    def activations(self) -> int:
        """An upper bound on the values that one example keeps for the backward pass."""
        per_token = 22 + (5 if self.conditioning == "cross-attention" else 0) + (3 if self.dropout else 0)
        per_token += 3 * self.swiglu + 4 * self.rms_norm + 6 * self.qk_norm + 2 * self.rotary
        return (self.depth + 1) * per_token * self.tokens * self.width
