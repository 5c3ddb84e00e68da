"""The verbs that chain stages: a whole recipe, and a sweep."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat

from dit.models.config import ModelConfig
from dit.weights.native import Description
from infra.errors import UserError
from infra.launch.jobs import every
from infra.launch.placement import Placement
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.cli.base import (
    Launched,
    check_lasting,
    check_without_data,
    known_gpus,
    launch,
    show_forecast,
    show_plan,
    show_settings,
    show_training,
)
from pipeline.cli.flags import POSITIONAL
from pipeline.cli.scores import show_scores
from pipeline.folders.manifests import MANIFEST
from pipeline.folders.output import RUN, SAMPLES, check_outside
from pipeline.settings.base import AnyPath, LocalPath
from pipeline.settings.recipe import Recipe, resolve
from pipeline.settings.site import Site, site_file


class Run(Recipe, Launched):
    """Make shards, train, sample, score and report, doing only what is not done yet.

    Example: dit run quickstart --out runs/quickstart
    """

    recipe: Annotated[str, POSITIONAL]
    """A YAML file, or a packaged recipe such as quickstart, quickstart-text, dit-xl2-256 or langdit-owt."""
    out: AnyPath | None = None
    """Gets the shards, run/, samples/ and report.html. Default: the recipe's name in the site's runs folder."""
    data: AnyPath | None = None
    """Where the shards are or go. Default: in OUT, or for the site's own data set in its data folder."""
    as_json: bool = Field(False, alias="json")
    """Print the score as JSON."""

    def run(self, site: Site) -> None:
        from infra.launch.execute import foresee
        from pipeline.planning.execution import check_precision, choose_fast_path, plan_training
        from pipeline.planning.trials import Variant, to_train
        from pipeline.results.report import refresh_report
        from pipeline.stages.chains import Chains, check_references
        from pipeline.tasks import task_of
        from pipeline.training.initial import Initial

        recipe, placement = resolve(site, self.recipe, self.given(Recipe)), self.placement(site)
        task, name = task_of(recipe), Path(self.recipe).stem
        out = self.out or site.runs / name
        data = self.data or (out / task.shards_kind if recipe.source else task.default_shards(recipe, site, None))
        if self.dry_run and not (recipe.source or getattr(site, task.site_source)):
            say(f"There is no source yet, so the data is not checked. {_how_to_name_a_source(recipe)}")
            check_without_data(recipe, config := task.likely_config(recipe, data), placement, samples=True)
            _show_the_rest(recipe, config, placement)
            return
        check_outside(out, source := _source(recipe, site))

        # What a late stage would refuse is refused now, not after weeks of training.
        (encode, config, labels), machines = task.prepare(recipe, source, data), foresee(placement)
        plan_training(recipe.train, task.train_spec(recipe, config), machines)
        choose_fast_path(recipe.sample, machines.hardware)
        check_precision(recipe.sample.precision, config.width, machines.hardware)
        trial = to_train(name, recipe, [Variant("", recipe)], data, out / RUN, out / SAMPLES)
        trial.check(config, labels)
        (train,) = Chains(site, source, _report_by_jobs(out, placement)).of(trial)
        check_references([trial], [train], thorough=not self.dry_run and not train.progress())

        if recipe.train.init_from and not train.progress():
            Initial.of(recipe.train.init_from, Description(model=config, kind="ema"), recipe.extensions)
        if self.dry_run:
            show_plan(encode, machines)
            if (data / MANIFEST).is_file():
                show_plan(train, machines)
            else:
                show_training(recipe, config)
            _show_the_rest(recipe, config, placement)
            return
        *_, last = every([train])
        results = launch([replace(encode, followers=(train,))], placement)
        if not placement.detach:
            refresh_report(out)
            show_scores(results.get(last.name) or last.stored_result(), self.as_json)


class Sweep(Recipe, Launched):
    """Train, sample and score every trial of a sweep file, doing only what is not done yet.

    Example: dit sweep sweeps/scaling.yaml --dry-run
    """

    file: Annotated[LocalPath, POSITIONAL]
    """The sweep. Flags override it in every trial."""
    out: AnyPath | None = None
    """Gets a folder for each trial, and report.html. Default: the file's name in the site's runs folder."""
    data: AnyPath | None = None
    """Where the shards are or go. Default: in OUT, or for the site's own data set in its data folder."""
    tflops: PositiveFloat = 250
    """The rate of one GPU that a dry run's estimate assumes."""

    def run(self, site: Site) -> None:
        from pipeline.planning.pace import GPUS_IN_A_NODE
        from pipeline.sweeps import estimate, sweep

        plan = sweep.Sweep.read(self.file, site, self.given(Recipe), self.out, self.data)
        placement = self.placement(site, plan.file.nodes, plan.file.ranks_per_node)
        is_sized = placement.nodes or placement.ranks_per_node
        if self.dry_run:
            gpus = known_gpus(placement)
            print(estimate.estimate(plan if is_sized else plan.sized(gpus or GPUS_IN_A_NODE), gpus, self.tflops))
            return
        from infra.launch.execute import foresee
        from pipeline.results.report import refresh_report
        from pipeline.results.runs import record_sweep
        from pipeline.stages.chains import Chains, check_references
        from pipeline.tasks import task_of

        check_lasting(plan.out)
        if (machines := foresee(placement)).hardware.kind == "cuda" and not is_sized:
            plan = plan.sized(machines.ranks)
        trials, report = [member.trial for member in plan.largest_first()], _report_by_jobs(plan.out, placement)
        encodes = any(trial.trains for trial in trials) and (plan.recipe.source or not (plan.data / MANIFEST).is_file())
        source = _source(plan.recipe, site) if encodes else None
        trainings = [job for trial in trials if trial.trains for job in Chains(site, source, report).of(trial)]
        others = [job for trial in trials if not trial.trains for job in Chains(site, None, report).of(trial)]
        check_references(trials, trainings + others, thorough=True)
        if source:
            check_outside(plan.out, source)
            encode, *_ = task_of(plan.recipe).prepare(plan.recipe, source, plan.data)
            trainings = [replace(encode, followers=tuple(trainings))]
        record_sweep(
            plan.out,
            [
                (m.trial.name, m.folder, m.trial.run, [e.name for e in m.trial.evaluations], m.changes)
                for m in plan.members
            ],
        )
        try:
            launch(trainings + others, placement)
        except Exception:
            refresh_report(plan.out)
            raise
        if not placement.detach:
            refresh_report(plan.out)


def _source(recipe: Recipe, site: Site) -> Location:
    from pipeline.tasks import task_of

    if source := recipe.source or getattr(site, task_of(recipe).site_source):
        return source
    raise UserError(f"The recipe names no source. {_how_to_name_a_source(recipe)}")


def _how_to_name_a_source(recipe: Recipe) -> str:
    from pipeline.tasks import task_of

    return f"Give --source, or set `{task_of(recipe).site_source}:` in {site_file()}."


def _report_by_jobs(out: Location, placement: Placement) -> Location | None:
    """Slurm's jobs outlive this command, so they keep the report up to date themselves."""
    return out if placement.launcher == "slurm" else None


def _show_the_rest(recipe: Recipe, config: ModelConfig, placement: Placement) -> None:
    from pipeline.tasks import task_of

    for section in ("sample", task_of(recipe).score_section):
        show_settings(section, getattr(recipe, section).model_dump(mode="json"))
    show_forecast(recipe, config, placement)
