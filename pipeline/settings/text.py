"""The settings of the stages that only text has."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from dit.components import Choice
from dit.models.langdit_config import SWITCHES, LangDiTArchitecture, LangDiTConfig, Preset, switches_of
from dit.objectives.text_settings import LangFlowSettings, PlaidSettings
from dit.weights.native import DEFAULT_TOKENIZER
from infra.errors import UserError
from pipeline.settings.base import Settings, validate

EMBEDDED_PROSE = Path("embedded:prose")
EMBEDDED_TOKENIZER = "embedded:prose-bpe"
TEXT_DEFAULTS: dict[str, Any] = {
    "train": {
        "steps": 1_000_000,
        "global_batch": 512,
        "learning_rate": 3e-4,
        "warmup_steps": 2500,
        "clip_norm": 1.0,
        "ema_ramp": True,
    },
    "sample": {"count": 1024, "steps": 128, "shard_size": 32},
}
"""For a text model, these replace the defaults of the settings that it shares with images."""
_SHORT_NAMES = {"distilgpt2": "distilbert/distilgpt2"} | {
    name: f"openai-community/{name}" for name in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
}


def full_name(name: str) -> str:
    """One spelling for each tokenizer or scorer, which also holds in another folder."""
    if name not in _SHORT_NAMES and (folder := Path(name).expanduser()).is_dir():
        return str(folder.resolve())
    return _SHORT_NAMES.get(name, name)


HubName = Annotated[str, Field(min_length=1), AfterValidator(full_name)]


class TokenizeSettings(Settings):
    tokenizer: HubName = DEFAULT_TOKENIZER
    """A Hugging Face name or a folder."""
    column: str = "text"
    """The field of JSON Lines, or the column of Parquet or Arrow, that holds a document."""
    documents: Literal["file", "line"] = "file"
    """What a document is in a plain text file. A line that begins or ends with <|endoftext|> parts two as well."""
    split: Literal["train", "validation", "test", "all"] | None = None
    """Which to take, where files or rows name several splits. Default: the training split."""
    validation_documents: NonNegativeInt | None = None
    """How many of the last documents to set aside. Default: a twentieth, but at most 100,000."""
    shard_bytes: PositiveInt = 64_000_000
    """How much of the source makes a shard. A compressed file is never cut."""


class LangDiTSettings(PlaidSettings, LangFlowSettings, LangDiTArchitecture):
    """Any one of these makes a recipe one for text."""

    preset: Annotated[Preset, BeforeValidator(lambda name: str(name).upper())] = "R7"
    """R1 is the baseline, and R2 to R7 turn on the six switches in turn."""
    depth: PositiveInt = 12
    """Blocks."""
    width: PositiveInt = 768
    """Features of a token."""
    heads: PositiveInt = 12
    """Attention heads."""
    length: Annotated[int, Field(ge=3, le=65536)] = 1024
    """Tokens in a sequence."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Dropout on each sublayer's output."""
    vocabulary: PositiveInt | None = None
    """Rows of the codebook. Default: the tokenizer's size."""
    rms_norm: bool | None = None
    """R2: RMSNorm in place of LayerNorm. This and the next five replace the preset's."""
    qk_norm: bool | None = None
    """R3: RMSNorm on queries and keys."""
    wide_conditioning: bool | None = None
    """R4: twice the narrow condition width."""
    detach_shortcut: bool | None = None
    """R5: the shortcut sends no gradient to the codebook. LangFlow only."""
    calibrate_shortcut: bool | None = None
    """R6: a learned, bounded factor on the shortcut. LangFlow only."""
    gate_self_conditioning: bool | None = None
    """R7: in training, the first guess is scaled by its confidence."""
    code_width: PositiveInt | None = None
    """Plaid: features of the space that is diffused. Default: 16."""
    packing: Literal["crops", "wrapped"] = "crops"
    """Random crops of the joined documents, or LangFlow's fixed blocks framed by BOS and EOS."""

    def config(self, tokenizer_size: int, components: Mapping[str, Choice] | None = None) -> LangDiTConfig:
        if self.vocabulary and self.vocabulary < tokenizer_size:
            raise UserError(
                f"`langdit.vocabulary` is {self.vocabulary:,}, but the tokenizer has {tokenizer_size:,} tokens. "
                "Raise it, or leave it out."
            )
        from dit.objectives.base import objective_of

        shape = self.model_dump(include=set(LangDiTConfig.model_fields), exclude_none=True)
        values: dict[str, Any] = {"vocabulary": tokenizer_size, "components": components or {}}
        values |= switches_of(self.preset) | shape
        objective: Any = objective_of(LangDiTConfig.model_construct(**values))
        return validate(LangDiTConfig, objective.complete_config(values, self), "langdit")

    def objective(self) -> dict[str, Any]:
        """Return what decides a run and is not in the model's config."""
        return self.model_dump(mode="json", exclude={*LangDiTConfig.model_fields, "preset", "radius_scale"})


def expand_preset(layer: dict[str, Any]) -> dict[str, Any]:
    """A preset stands for all six switches, so it overrides those of the layers before it."""
    return dict.fromkeys(SWITCHES) | layer if "preset" in layer else layer


class GenPPLSettings(Settings):
    scorer: HubName = "openai-community/gpt2-large"
    """A causal language model: a Hugging Face name or a folder."""
    counting: Literal["langflow", "mdlm"] = "langflow"
    """Count every token, or as MDLM and Duo do, of the end-of-text tokens only the first."""
    column: str = "text"
    """The field of a JSON Lines file that holds a sample."""
    length: PositiveInt | None = None
    """MDLM's rule cuts samples to the generator's length. Default: that of the shards, or 1,024."""
    batch: PositiveInt | None = None
    """Samples in one call of the scorer. Default: by device."""


class NllSettings(Settings):
    mode: Literal["total", "frozen", "none"] = "total"
    """LangFlow's self-conditioning. `frozen` is the published protocol, but no true bound."""
    steps: PositiveInt | None = None
    """Heun steps (default: 128), or for Plaid the times drawn for each sequence (default: 32)."""
    count: Annotated[int, Field(ge=2)] = 256
    """Validation sequences, spread evenly, or all if there are fewer."""
    packing: Literal["crops", "wrapped"] | None = None
    """Default: as the model was trained."""
    length: Annotated[int, Field(ge=3, le=65536)] | None = None
    """Default: the model's."""
    seed: NonNegativeInt = 0
    """Seeds the noise and the probes."""
    step: PositiveInt | None = None
    """Which of a run's checkpoints. Default: the newest."""
    ema: bool = True
    """Use the EMA weights, not the raw ones."""
    batch: PositiveInt | None = None
    """Sequences at once. Default: by device and model."""
