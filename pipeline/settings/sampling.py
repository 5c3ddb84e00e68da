"""The settings of sampling, for images and text."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from dit.execution import Precision
from dit.weights import posthoc
from pipeline.settings.base import AnyPath
from pipeline.settings.execution import ExecutionSettings

ProtocolName = Literal[
    "dit-scaling",
    "dit-sampling-compute",
    "dit-unguided",
    "dit-guided",
    "repa-unguided",
    "repa-guided",
    "reg-guided",
    "sr-dit",
    "langdit-128",
    "langdit-1024",
]


class SampleSettings(ExecutionSettings):
    protocol: ProtocolName | None = None
    """The settings of a paper's experiment. Flags override them."""
    count: PositiveInt = 100
    """Samples to make. For text the default is 1,024."""
    sampler: str | None = None
    """ddpm or ddim; for flow, euler, heun or sde; for Plaid, ddpm or euler; or an extension's. Default: the first."""
    steps: Annotated[int, Field(ge=2, le=16384)] = 250
    """Denoising steps. For text the default is 128."""
    temperature: PositiveFloat = 1.0
    """Text: below 1 sharpens samples. It divides LangFlow's logits, and Plaid's implied noise."""
    length: Annotated[int, Field(ge=1, le=65536)] | None = None
    """Text: tokens in a sample. Default: as in training."""
    guidance: NonNegativeFloat = 1.0
    """The scale of guidance: 1 is none, and 0 is the guide alone."""
    guide: Literal["null-class", "path-drop", "checkpoint"] = "null-class"
    """What to push away from: the null class, SPRINT without its middle blocks, or a weaker checkpoint."""
    guide_model: AnyPath | None = None
    """The run or weights of that checkpoint. Default: the run that is sampled."""
    guide_step: PositiveInt | None = None
    """Its step. Default: the newest of `guide_model`."""
    guidance_interval: tuple[NonNegativeFloat, NonNegativeFloat] = (0.0, 1.0)
    """Guide only in this part of the way from noise (0) to the image (1). 0.3 1 is typical."""
    guided_channels: Literal[3, 4] = 3
    """The DiT paper guides three of Stable Diffusion's four channels. Other latents and guides take all."""
    decoder: str | None = None
    """ema, mse, a Hugging Face name or a folder. Default: the VAE, or for text the tokenizer, of the training data."""
    labels: Literal["random", "balanced"] = "random"
    """Draw each label at random, as the paper does, or take the classes in turn."""
    classes: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """The labels to choose from. Default: all that had training images."""
    seed: NonNegativeInt = 0
    """Sample i depends only on this and i."""
    step: PositiveInt | None = None
    """Which of a run's checkpoints. Default: the newest."""
    ema: bool = True
    """Use the EMA weights, not the raw ones."""
    ema_width: Annotated[float, Field(gt=0, le=posthoc.LONGEST)] | None = None
    """For a run with `posthoc_ema`: mix an EMA whose width is this share of the run. 0.03 to 0.15 is typical."""
    heads: PositiveInt | None = None
    """For a file in the authors' format whose width is none of the paper's."""
    precision: Precision | None = None
    """Below fp32 the decoder uses mixed precision too. Default: bf16 where the hardware has it."""
    npz: bool = False
    """Also write samples.npz, for ADM's evaluator."""
    shard_size: PositiveInt = 256
    """Samples in a shard. For text the default is 32."""
    batch: PositiveInt | None = None
    """Samples denoised at once. Default: by device and model."""

    @field_validator("guidance_interval")
    @classmethod
    def _rises(cls, interval: tuple[float, float]) -> tuple[float, float]:
        if not interval[0] < interval[1] <= 1:
            raise ValueError("it should be two rising numbers from 0 to 1")
        return interval
