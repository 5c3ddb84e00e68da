"""The settings of a DiT, and what all networks' configs share. A config is what weights record of their network."""

from typing import ClassVar, Literal, NamedTuple, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dit.components import Choice
from dit.settings import Settings, Share

LATENT_CHANNELS = 4
PIXELS_PER_LATENT = 8
TIME_FEATURES = 256
MLP_RATIO = 4

BLOCK_SWITCHES = ("swiglu", "rms_norm", "qk_norm", "rotary", "value_residual")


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


class NetworkSettings(Settings):
    network: str | None = None
    """An extension's network, in place of ours."""
    block: str | None = None
    """An extension's block, in place of ours."""


class ModelConfig(NetworkSettings):
    task: ClassVar[Literal["images", "text"]]

    depth: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    components: dict[str, Choice] = {}  # noqa: RUF012
    """By name, those of its network, block, objective and autoencoder that are from extensions."""

    @property
    def objective_name(self) -> str:
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


class DiTArchitecture(NetworkSettings):
    conditioning: Literal["adaln-zero", "adaln", "cross-attention", "in-context"] = "adaln-zero"
    """How the timestep and class enter each block."""
    dropout: Share = 0.0
    """Dropout on each sublayer's output."""
    objective: str = "ddpm"
    """`ddpm`, the paper's diffusion with learned variance; `flow`, which is flow matching; or an extension's."""
    swiglu: bool = False
    """SwiGLU in place of the GELU MLP, with as many parameters."""
    rms_norm: bool = False
    """RMSNorm with a learned gain in place of LayerNorm."""
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys, which guards long runs against divergence."""
    rotary: bool = False
    """Rotary positions in two dimensions, as well as the position table."""
    value_residual: bool = False
    """Each block mixes the first block's attention values into its own."""
    sprint: bool = False
    """SPRINT: fuse the input and output of the middle blocks, so that most tokens can skip those in training."""
    dense_blocks: PositiveInt = 2
    """SPRINT: the blocks at each end that always see every token."""
    path_drop: Share = 0.1
    """SPRINT: how often an image is trained without its middle blocks, which makes path-drop guidance possible."""
    class_token: bool = False
    """REG: denoise the teacher's class token together with the image, as one more token."""


class DiTConfig(ModelConfig, DiTArchitecture):
    task = "images"

    patch: PositiveInt
    latent_size: PositiveInt = 32
    channels: PositiveInt = LATENT_CHANNELS
    stride: PositiveInt = PIXELS_PER_LATENT
    classes: PositiveInt = 1000
    time_shift: PositiveFloat = 1.0
    teacher_width: NonNegativeInt = 0
    """The width of the features that it is trained with, or 0 without a teacher."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        if self.width % 4:
            raise ValueError(f"width {self.width} must be a multiple of 4, for the position table")
        if self.latent_size % self.patch:
            raise ValueError(
                f"patch {self.patch} must divide the latent side, {self.latent_size} (image size / {self.stride})"
            )
        if self.conditioning != "adaln-zero" and (on := [name for name in BLOCK_SWITCHES if getattr(self, name)]):
            raise ValueError(f"`{on[0]}` needs adaln-zero conditioning")
        if (self.rotary or self.qk_norm) and self.width % (4 * self.heads):
            raise ValueError(
                f"`rotary` and `qk_norm` need heads of a multiple of 4 features, not {self.width // self.heads}"
            )
        if self.value_residual and self.block:
            raise ValueError("`value_residual` has a block of its own, so it cannot go with `block`")
        if self.conditioning == "in-context" and (self.sprint or self.class_token):
            raise ValueError("`sprint` and `class_token` cannot go with in-context conditioning")
        if self.sprint and not self.middle_blocks:
            raise ValueError(f"`sprint` needs a depth over {2 * self.dense_blocks}, or fewer `dense_blocks`")
        if self.class_token and not self.teacher_width:
            raise ValueError("`class_token` needs a `train.teacher`")
        return self

    @property
    def image_size(self) -> int:
        return self.latent_size * self.stride

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return (self.channels, self.latent_size, self.latent_size)

    @property
    def patches(self) -> int:
        return (self.latent_size // self.patch) ** 2

    @property
    def tokens(self) -> int:
        return self.patches + self.class_token + (2 if self.conditioning == "in-context" else 0)

    @property
    def middle_blocks(self) -> range:
        """These are the blocks that SPRINT makes sparse."""
        return range(self.dense_blocks, self.depth - self.dense_blocks)

    @property
    def objective_name(self) -> str:
        return self.objective
