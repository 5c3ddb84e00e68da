"""The shape of a LangDiT, its six switches, and what one forward pass through it costs."""

import math
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from dit.models.config import MLP_RATIO, TIME_FEATURES

Formulation = Literal["langflow", "plaid"]
Preset = Literal["R1", "R2", "R3", "R4", "R5", "R6", "R7"]
SWITCHES = (
    "rms_norm",
    "qk_norm",
    "wide_conditioning",
    "detach_shortcut",
    "calibrate_shortcut",
    "gate_self_conditioning",
)
LANGFLOW_ONLY = ("detach_shortcut", "calibrate_shortcut")
PLAID_LEVEL_FEATURES = 64
PLAID_SCHEDULE_UNITS = 1024


def switches_of(preset: Preset, formulation: Formulation) -> dict[str, bool]:
    """R1 is the baseline, and each later preset turns on one more switch."""
    on = set(SWITCHES[: int(preset[1]) - 1]) - set(LANGFLOW_ONLY if formulation == "plaid" else ())
    return {switch: switch in on for switch in SWITCHES}


class LangDiTConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    formulation: Formulation
    vocabulary: int = Field(ge=2)
    length: PositiveInt
    depth: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    code_width: PositiveInt
    """Of the space that is diffused: m."""
    radius: PositiveFloat
    """The norm of every row of the codebook: rho."""
    narrow_condition_width: PositiveInt = 128
    calibration_width: PositiveInt = 32
    dropout: float = Field(0.0, ge=0, lt=1)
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
        if self.formulation == "langflow" and self.code_width != self.width:
            raise ValueError("LangFlow diffuses vectors of the model's own width, so `code_width` must be left out")
        if self.formulation == "plaid" and (self.detach_shortcut or self.calibrate_shortcut):
            raise ValueError(f"{' and '.join(LANGFLOW_ONLY)} do not transfer to Plaid")
        return self

    @property
    def condition_width(self) -> int:
        return self.narrow_condition_width * (2 if self.wide_conditioning else 1)

    @property
    def gumbel_start(self) -> tuple[float, float, float]:
        """mu, beta and A: LangFlow's released values, moved with the capacity of a channel of this radius."""
        entropy = min(7.02, math.log(self.vocabulary))
        return 4.723 + math.log(self.radius**2 / 768) + math.log(7.02 / entropy), 0.852, entropy

    @property
    def parameters(self) -> int:
        d, c, m, v = self.width, self.condition_width, self.code_width, self.vocabulary
        block = (4 + 2 * MLP_RATIO) * d * d + (MLP_RATIO + 1) * d + 2 * d + 6 * d * (c + 1)
        block += 2 * d // self.heads * self.qk_norm
        head = d + 2 * d * (c + 1) + v * (d + 1) + ((c + 2) * self.calibration_width + 1) * self.calibrate_shortcut
        schedule = 3 if self.formulation == "langflow" else 3 * PLAID_SCHEDULE_UNITS + 2
        return v * m + self._input_weights + (TIME_FEATURES + c + 2) * c + self.depth * block + head + schedule

    @property
    def gflops(self) -> float:
        """10^9 multiply-adds in one forward pass over a sequence, the logits and their shortcut included."""
        d, c, n = self.width, self.condition_width, self.length
        block = n * (4 + 2 * MLP_RATIO) * d * d + 2 * n * n * d + 6 * c * d
        ends = n * (2 * d * self.code_width + self.vocabulary * (d + self.code_width))
        return (self.depth * block + ends + (TIME_FEATURES + c + 2 * d) * c) / 1e9

    @property
    def activations(self) -> int:
        """An upper bound on the values that one sequence keeps for the backward pass. No logits are among them."""
        return (self.depth + 2) * (36 + (3 if self.dropout else 0)) * self.length * self.width

    @property
    def _input_weights(self) -> int:
        return self.width * (2 * self.code_width + (PLAID_LEVEL_FEATURES if self.formulation == "plaid" else 0))
