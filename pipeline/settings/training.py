"""The settings of a DiT, and of training any model."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from dit.components import Choice
from dit.execution import Precision
from dit.models.config import PAPER_MODELS, PIXELS_PER_LATENT, DiTArchitecture, DiTConfig, Routing
from dit.objectives.flow.settings import FlowSettings
from dit.objectives.teaching.settings import AlignmentSettings, ClassTokenSettings
from dit.settings import Share
from dit.weights import posthoc
from infra.errors import UserError
from pipeline.settings.base import AnyPath, validate
from pipeline.settings.execution import ExecutionSettings


class ModelSettings(DiTArchitecture):
    name: str | None = None
    """One of the paper's twelve: S, B, L or XL with patch 2, 4 or 8, as in XL/2."""
    depth: PositiveInt | None = None
    """Blocks. This and the next three replace the named model's."""
    width: PositiveInt | None = None
    """Features of a token."""
    heads: PositiveInt | None = None
    """Attention heads."""
    patch: PositiveInt | None = None
    """Side of a patch, in latent pixels."""
    classes: PositiveInt | None = None
    """The number of classes that the data must have. Default: whatever it has."""
    time_shift: PositiveFloat | None = None
    """Flow matching: shift the times toward noise. Default: by the latents' size, but 1 for 4 channels at stride 8."""

    @field_validator("name")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name and (name := name.upper().removeprefix("DIT-")) not in PAPER_MODELS:
            raise ValueError(f"it should be one of {', '.join(PAPER_MODELS)}")
        return name

    def config(
        self, image_size: int, classes: int, components: Mapping[str, Choice] | None = None, **defaults: Any
    ) -> DiTConfig:
        if self.classes not in (None, classes):
            raise UserError(
                f"The recipe is for {self.classes} classes, but the data has {classes}. "
                f"Use other data, or --model.classes {classes}."
            )
        values = PAPER_MODELS.get(self.name or "", {}) | self.model_dump(exclude={"name"}, exclude_none=True)
        if missing := [name for name in ("depth", "width", "heads", "patch") if name not in values]:
            raise UserError(f"The recipe needs `model.name`, such as XL/2, or else the model's {', '.join(missing)}.")
        side = image_size // defaults.get("stride", PIXELS_PER_LATENT)
        derived = {"latent_size": side, "classes": classes, "components": components or {}}
        return validate(DiTConfig, defaults | values | derived, "model")


class TrainSettings(ClassTokenSettings, AlignmentSettings, FlowSettings, ExecutionSettings):
    steps: PositiveInt = 400_000
    """Train up to this step. A higher value extends a finished run."""
    global_batch: PositiveInt = 256
    """Examples in one update, over all ranks."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of the data and all noise."""
    learning_rate: PositiveFloat = 1e-4
    """AdamW's rate."""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over these steps."""
    decay_steps: PositiveInt | None = None
    """The rate falls linearly to `final_learning_rate` at this step, and stays there. Default: no decay."""
    final_learning_rate: PositiveFloat = 1e-6
    """The rate from `decay_steps` on."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's two decays."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled decay, on every weight."""
    clip_norm: PositiveFloat | None = None
    """Clip the gradient to this norm. Default: no clipping."""
    ema_decay: Share = 0.9999
    """The EMA averages about the last 1 / (1 - decay) steps, or in a shorter run all of them."""
    ema_ramp: bool = False
    """After update n the decay is at most (1 + n) / (10 + n), so that the EMA is mostly of the last tenth of a run."""
    posthoc_ema: bool = False
    """Keep two more averages in each snapshot, from which sampling can mix an EMA of any `ema_width`."""
    label_dropout: Annotated[float, Field(ge=0, le=1)] = 0.1
    """How often the null class replaces the label, which is what makes guidance possible."""
    teacher: str | None = None
    """Learn from this DINOv2's features: a Hugging Face name, a folder or `none`. The shards must hold the crops."""
    auxiliary_losses: tuple[str, ...] = ()
    """Extensions' losses, which are added to the objective's."""
    routing_share: Share = 0.0
    """The share of each image's tokens that skip the middle blocks in training, by TREAD's routing or by SPRINT."""
    routing_blocks: tuple[NonNegativeInt, PositiveInt] | None = None
    """They leave before the first of these blocks, from 0, and rejoin before the second. Default: 2, depth - 4."""
    routing_until: PositiveInt | None = None
    """Train without routing from this step on. It may be set or moved until the run gets there."""
    init_from: AnyPath | None = None
    """Fine-tune: start from these weights, in any form that `dit sample` takes."""
    micro_batch: PositiveInt | None = None
    """Examples in one forward pass on one rank. Default: the most that fit."""
    activation_checkpointing: bool = False
    """Compute each block again in the backward pass. It saves memory, costs a third more, and uses no CUDA graphs."""
    zero: Literal[1, 2, 3] = 1
    """ZeRO stage: shard the optimizer (1), also the gradients (2), also the weights (3). Stage 1 sends the least."""
    precision: Precision | None = None
    """The working type; fp8 is bf16 with the blocks' matmuls in fp8. Default: bf16 where the hardware has it."""
    cuda_graphs: bool = True
    """Replay each block as a CUDA graph, on a GPU under ZeRO 1 or 2."""
    log_every: PositiveInt = 100
    """Steps between rows of metrics."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    validate_every: PositiveInt | None = None
    """Text: steps between validation losses. Default: as for checkpoints."""
    validation_batches: PositiveInt = 1
    """Text: global batches in a validation loss."""
    checkpoint_every: PositiveInt = 10_000
    """Steps between checkpoints."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay whole, to resume from."""
    snapshot_every: PositiveInt | None = None
    """Steps between checkpoints whose EMA is kept for good. Default: that of every checkpoint is."""
    score_every: PositiveInt | None = None
    """Steps between checkpoints that jobs of their own sample and score, by the recipe's `sample` and `fid`."""

    @field_validator("teacher")
    @classmethod
    def _off_by_flag(cls, name: str | None) -> str | None:
        return None if name and name.lower() in ("none", "null") else name

    @property
    def averages(self) -> int:
        return 1 + self.posthoc_ema * len(posthoc.WIDTHS)

    def check_routing(self, model: DiTConfig) -> None:
        if not self.routing_share:
            return
        if model.conditioning == "in-context":
            raise UserError("Token routing is for image models whose conditioning is not in-context. Leave it out.")
        blocks, kept = self.routing_at(0, model) or (range(0), 0)
        if not blocks or blocks.stop >= model.depth:
            raise UserError(
                f"Routed tokens would leave before block {blocks.start} and rejoin before block {blocks.stop}. "
                f"Give `routing_blocks` as two rising numbers below the depth, {model.depth}."
            )
        if model.value_residual and not blocks.start:
            raise UserError("`value_residual` needs every token in the first block. Start `routing_blocks` at 1.")
        if not 0 < kept < model.tokens:
            raise UserError(
                f"A `routing_share` of {self.routing_share:g} keeps {kept} of {model.tokens} tokens. Change it."
            )

    def routing_at(self, step: int, model: Any) -> Routing | None:
        if not self.routing_share or step >= (self.routing_until or step + 1):
            return None
        blocks = model.middle_blocks if model.sprint else range(*self.routing_blocks or (2, model.depth - 4))
        return Routing(blocks, round(model.tokens * (1 - self.routing_share)))

    def unseen_labels(self, present: Iterable[int], classes: int) -> tuple[int, ...]:
        """Return the labels that training never shows the model. The null label is the one after the classes."""
        seen = {*(present if self.label_dropout < 1 else ()), *([classes] if self.label_dropout else ())}
        return tuple(label for label in range(classes + 1) if label not in seen)

    def saves_at(self, step: int) -> bool:
        periods = (self.checkpoint_every, self.snapshot_every, self.score_every, self.steps)
        return any(period and step % period == 0 for period in periods)

    def keeps_snapshot_of(self, step: int) -> bool:
        periods = (self.snapshot_every or self.checkpoint_every, self.score_every, self.steps)
        return step <= self.steps and any(period and step % period == 0 for period in periods)

    def learning_rate_at(self, step: int) -> float:
        """The rate of update `step`, counted from 0. It does not depend on `steps`, so extending changes no past."""
        decayed = min(1, step / self.decay_steps) if self.decay_steps else 0
        rate = self.learning_rate + decayed * (self.final_learning_rate - self.learning_rate)
        return rate * min(1, (step + 1) / max(1, self.warmup_steps))
