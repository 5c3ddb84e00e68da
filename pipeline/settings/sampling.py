"""The settings of sampling, for images and text."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from dit.models.config import SAMPLERS, DiTConfig, Sampler
from infra.errors import UserError
from pipeline.settings.execution import ExecutionSettings, Precision

_DDPM_STEPS = 1000
ProtocolName = Literal[
    "dit-scaling", "dit-sampling-compute", "dit-unguided", "dit-guided", "langdit-128", "langdit-1024"
]


class SampleSettings(ExecutionSettings):
    protocol: ProtocolName | None = None
    """The settings of one of the paper's experiments. Flags override them."""
    count: PositiveInt = 100
    """Samples to make. For text the default is 1,024."""
    sampler: Sampler | None = None
    """ddpm (the default) or ddim; under flow matching, euler (the default) or heun. Text: ddpm is Plaid's default."""
    steps: Annotated[int, Field(ge=2, le=16384)] = 250
    """Denoising steps. For text the default is 128."""
    temperature: PositiveFloat = 1.0
    """Text: below 1 sharpens samples. It divides LangFlow's logits, and Plaid's implied noise."""
    length: Annotated[int, Field(ge=1, le=65536)] | None = None
    """Text: tokens in a sample. Default: as in training."""
    guidance: NonNegativeFloat = 1.0
    """Classifier-free guidance: 1 is none, and 0 is unconditional."""
    guidance_interval: tuple[NonNegativeFloat, NonNegativeFloat] = (0.0, 1.0)
    """Guide only in this part of the way from noise (0) to the image (1). 0.3 1 is typical."""
    guided_channels: Literal[3, 4] = 3
    """The paper guides three of the four latent channels."""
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

    def check_for_text(self, formulation: str) -> None:
        self._refuse(("guidance", "guidance_interval", "guided_channels", "labels", "classes", "npz"), "dit-", "images")
        if self.sampler == "heun":
            raise UserError("Heun's sampler is for models of images, and this is not one. Leave `sampler` out.")
        if formulation == "langflow" and self.sampler == "ddpm":
            raise UserError("LangFlow has no ancestral sampler. Leave `sampler` out.")

    def _refuse(self, names: tuple[str, ...], protocols: str, others: str) -> None:
        if self.protocol and self.protocol.startswith(protocols):
            raise UserError(f"The protocol {self.protocol} is for models of {others}, and this is not one.")
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise UserError(f"`{name}` is for models of {others}, and this is not one. Leave it out.")

    def check_for_images(self, model: DiTConfig, unseen_labels: tuple[int, ...]) -> None:
        self._refuse(("temperature", "length"), "langdit-", "text")
        classes, samplers = model.classes, SAMPLERS[model.objective]
        if self.sampler not in (None, *samplers):
            cause = f"The protocol {self.protocol}" if self.protocol and self.sampler == "ddpm" else "The request"
            raise UserError(
                f"{cause} asks for the {self.sampler} sampler, but this model's objective is {model.objective}. "
                f"Set `sampler` to {' or '.join(samplers)}."
            )
        if model.objective == "ddpm" and self.steps > _DDPM_STEPS:
            raise UserError(f"`steps` is {self.steps:,}, but a DiT's chain has only {_DDPM_STEPS:,}.")
        if self.guidance != 1 and classes in unseen_labels:
            raise UserError(
                "Guidance needs the null class, which a label dropout of 0 never trains. Use a guidance of 1."
            )
        if self.classes and max(self.classes) >= classes:
            raise UserError(f"--classes has {max(self.classes)}, but this model's labels run from 0 to {classes - 1}.")
        if untrained := set(self.classes or ()) & set(unseen_labels):
            raise UserError(f"--classes has {min(untrained)}, but this model is trained on no image of that class.")
