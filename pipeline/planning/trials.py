"""A trial is one run, and the samples and scores that are wanted of it. `stages.chains` makes its jobs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dit.models.config import ModelConfig
from dit.weights.native import checkpoints
from infra.errors import UserError
from infra.storage.files import Location
from pipeline.settings.recipe import Recipe
from pipeline.settings.sampling import SampleSettings
from pipeline.tasks import task_of
from pipeline.training.ledger import check_nothing_is_lost


class Variant(NamedTuple):
    name: str
    """It is named for its changes to `sample`. Variants of one name share their samples."""
    recipe: Recipe


@dataclass(frozen=True)
class Evaluation:
    name: str
    samples: Location
    step: int
    settings: SampleSettings
    scorings: list[Recipe]
    """Each asks for a score, by its `fid` and `reference` or by its `genppl`."""


@dataclass(frozen=True)
class Trial:
    name: str
    recipe: Recipe
    data: Location
    run: Location
    evaluations: list[Evaluation]
    trains: bool = True
    most_ranks: int | None = None

    def check(self, model: ModelConfig, labels: Collection[int] | None = None) -> None:
        """`labels` are those that have images, where that is known."""
        for evaluation in self.evaluations:
            task_of(model).foreseen_generator(evaluation.scorings[0], model, labels).check(evaluation.settings)


def evaluations(variants: Sequence[Variant], steps: Sequence[int], home: Location) -> list[Evaluation]:
    """Evaluate each variant at `steps`, unless it names its own."""
    found: dict[tuple[int, str], Evaluation] = {}
    for name, recipe in variants:
        if recipe.sample.count < 2:
            raise UserError("A score needs at least 2 samples. Raise `sample.count`.")
        for step in [recipe.sample.step] if recipe.sample.step else steps:
            folder = f"step-{step:08d}-{name}".removesuffix("-")
            settings = recipe.sample.model_copy(update={"step": step})
            evaluation = found.setdefault((step, name), Evaluation(folder, home / folder, step, settings, []))
            if evaluation.settings != settings:
                raise UserError(f"Two evaluations would both write {folder}. Give each a `name`.")
            if recipe not in evaluation.scorings:
                evaluation.scorings.append(recipe)
    return sorted(found.values(), key=lambda evaluation: evaluation.step)


def to_train(
    name: str, recipe: Recipe, variants: Sequence[Variant], data: Location, run: Location, home: Location
) -> Trial:
    """It is scored every `score_every` steps, as far as those checkpoints are there or to come, and at the end."""
    train, saved = recipe.train, checkpoints(run)
    check_nothing_is_lost(run)
    if not saved and (earlier := next(home.glob("step-[0-9]*"), None)):
        raise UserError(f"{earlier} is of an earlier run, as {run} has no checkpoint. Delete or move {home} first.")

    def will_exist(step: int) -> bool:
        return step in saved or (step > max(saved, default=0) and train.keeps_snapshot_of(step))

    period = train.score_every or train.steps
    wanted = evaluations(variants, [*filter(will_exist, range(period, train.steps, period)), train.steps], home)
    for evaluation in wanted:
        if not will_exist(evaluation.step):
            raise UserError(
                f"Step {evaluation.step:,} of {run} is to be sampled, but the run keeps no checkpoint of that step. "
                "Change `sample.step` or `train.steps`, or for a new run give a `train.snapshot_every` that divides it."
            )
        sample = evaluation.settings
        if sample.ema_width and not train.posthoc_ema:
            raise UserError("`sample.ema_width` needs `train.posthoc_ema`.")
        is_self_guided = sample.guidance != 1 and sample.guide == "checkpoint" and not sample.guide_model
        if is_self_guided and (step := sample.guide_step) and not (step < evaluation.step and will_exist(step)):
            raise UserError(f"`guide_step` is {step:,}, but it must be a snapshot before step {evaluation.step:,}.")
    return Trial(name, recipe, data, run, wanted)
