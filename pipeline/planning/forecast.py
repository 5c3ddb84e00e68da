"""How many GPUs a run should get, and what it will take on them. It needs no data and no GPU."""

from typing import NamedTuple

from dit.models.config import ModelConfig
from infra.devices import Hardware
from infra.engine import memory
from infra.launch.jobs import Machines
from pipeline.planning.execution import memory_needs, plan_training
from pipeline.planning.pace import ASSUMED_GPU, ASSUMED_TFLOPS, GPUS_IN_A_NODE, Pace
from pipeline.settings.recipe import Recipe
from pipeline.settings.training import TrainSettings
from pipeline.tasks import task_of

_GPU = Hardware.typical(gpu=True)


class Forecast(NamedTuple):
    ranks: int
    hours: float
    gigabytes: float
    """The memory that it takes on each GPU."""
    limit: str

    def __str__(self) -> str:
        return (
            f"On {self.ranks} x {ASSUMED_GPU}, assumed to sustain {ASSUMED_TFLOPS} TFLOP/s each, the whole training "
            f"would take {self.hours:,.1f} hours ({self.ranks * self.hours:,.1f} GPU-hours) and "
            f"{self.gigabytes:,.0f} GB on each. "
            f"The {self.limit} sets the pace. This is a model, which leaves out traffic between nodes."
        ) + " Warning: that does not fit. Give more GPUs, a smaller --micro-batch or --zero 3." * (
            1e9 * self.gigabytes > (_GPU.memory_bytes or 0)
        )


def _dividing(train: TrainSettings, most: int) -> list[int]:
    return [ranks for ranks in range(1, most + 1) if train.global_batch % (ranks * (train.micro_batch or 1)) == 0]


def forecast(recipe: Recipe, config: ModelConfig, ranks: int | None, tflops: float = ASSUMED_TFLOPS) -> Forecast:
    """Without `ranks`, it takes as many of a usual node's GPUs as divide the batch."""
    spec, train = task_of(recipe).train_spec(recipe, config), recipe.train
    ranks = ranks or max(_dividing(train, GPUS_IN_A_NODE), default=1)
    settings, execution = plan_training(train.model_copy(update={"wandb": None}), spec, Machines(ranks, _GPU))
    state, example = memory_needs(spec, settings, execution, ranks)
    seconds, limit = Pace.of(config, train).step(ranks, tflops, execution.accumulation)
    return Forecast(ranks, train.steps * seconds / 3600, (state + execution.micro_batch * example) / 1e9, limit)


def fitting_ranks(recipe: Recipe, config: ModelConfig, most: int) -> int:
    """Give a trial only the GPUs that it can keep busy, or more if it would not fit in their memory."""
    train = recipe.train
    spec, rows = task_of(recipe).train_spec(recipe, config), train.micro_batch or 1
    counts = _dividing(train, most)
    pace = Pace.of(config, train)
    busy = max((ranks for ranks in counts if pace.keeps_busy(ranks, ASSUMED_TFLOPS)), default=1)
    for ranks in counts:
        if ranks >= busy:
            state, example = memory_needs(spec, *plan_training(train, spec, Machines(ranks, _GPU)), ranks)
            if rows * example <= memory.activation_budget(_GPU, state):
                return ranks
    return most
