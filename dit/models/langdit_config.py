"""The settings of a LangDiT, with its six switches."""

import math
from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from dit.models.config import ModelConfig, NetworkSettings
from dit.settings import Share

Preset = Literal["R1", "R2", "R3", "R4", "R5", "R6", "R7"]
SWITCHES = (
    "rms_norm",
    "qk_norm",
    "wide_conditioning",
    "detach_shortcut",
    "calibrate_shortcut",
    "gate_self_conditioning",
)


def switches_of(preset: Preset) -> dict[str, bool]:
    """R1 is the baseline, and each later preset turns on one more switch."""
    return {switch: number < int(preset[1]) - 1 for number, switch in enumerate(SWITCHES)}


class LangDiTArchitecture(NetworkSettings):
    formulation: str = "langflow"
    """The objective and its samplers: `langflow`, `plaid`, or an extension's."""
    narrow_condition_width: PositiveInt = 128
    """Features of the noise level's embedding."""
    calibration_width: PositiveInt = 32
    """Hidden features of R6's factor."""


class LangDiTConfig(ModelConfig, LangDiTArchitecture):
    task = "text"

    vocabulary: int = Field(ge=2)
    length: PositiveInt
    code_width: PositiveInt
    """The width of the space that is diffused: m."""
    radius: PositiveFloat
    """The norm of every row of the codebook: rho."""
    dropout: Share = 0.0
    rms_norm: bool = False
    qk_norm: bool = False
    wide_conditioning: bool = False
    detach_shortcut: bool = False
    calibrate_shortcut: bool = False
    gate_self_conditioning: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width {self.width} must give each of {self.heads} heads an even number of features")
        return self

    @property
    def objective_name(self) -> str:
        return self.formulation

    @property
    def condition_width(self) -> int:
        return self.narrow_condition_width * (2 if self.wide_conditioning else 1)

    @property
    def gumbel_start(self) -> tuple[float, float, float]:
        """mu, beta and A: LangFlow's released values, moved with the capacity of a channel of this radius."""
        entropy = min(7.02, math.log(self.vocabulary))
        return 4.723 + math.log(self.radius**2 / 768) + math.log(7.02 / entropy), 0.852, entropy
