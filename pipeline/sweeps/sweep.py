"""A sweep file, resolved into trials."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from dit.errors import ComponentError
from dit.models.config import ModelConfig
from dit.weights.native import checkpoints
from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location, locate, read_json
from pipeline.folders.extensions import with_trusted
from pipeline.folders.manifests import MANIFEST
from pipeline.folders.output import RUN, SAMPLES
from pipeline.identity.differences import flatten
from pipeline.planning.costs import Cost
from pipeline.planning.forecast import fitting_ranks
from pipeline.planning.trials import Trial, Variant, evaluations, to_train
from pipeline.results.runs import Run, find_runs
from pipeline.settings.base import read_settings
from pipeline.settings.recipe import PACKAGED, Recipe, combine, recipe_layers, refuse_idle, resolve
from pipeline.settings.site import Site
from pipeline.sweeps.file import Change, SweepFile, changes, folder_name
from pipeline.tasks import task_of

_TRIAL_SECTIONS, _EVALUATION_SECTIONS = (
    ("model", "langdit", "train", "components"),
    ("sample", "fid", "genppl", "components"),
)


@dataclass(frozen=True)
class Member:
    trial: Trial
    folder: Location
    model: ModelConfig
    cost: Cost
    changes: dict[str, Any] = field(default_factory=dict)
    """Its entry among the trials, by dotted name."""

    @property
    def training_gflops(self) -> float:
        train = self.trial.recipe.train
        return self.cost.training_gflops(train, train.steps) if self.trial.trains else 0


@dataclass(frozen=True)
class Sweep:
    file: SweepFile
    recipe: Recipe
    """The first trial's recipe."""
    out: Location
    data: Location
    members: list[Member]
    """They are in the file's order."""

    @classmethod
    def read(cls, path: Path, site: Site, flags: dict[str, Any], out: Location | None, data: Location | None) -> Self:
        file = read_settings(SweepFile, path)
        base = [*recipe_layers(file.base, path.parent), file.given(Recipe)]
        to_run = changes(file.trials, "trials", _TRIAL_SECTIONS, path, flags) if file.trials or not file.runs else []
        # Trials share their shards, so the first one's settings for those are all's.
        recipe = combine(site, [*base, *(change.layer for change in to_run[:1]), flags])
        out = out or file.out or site.runs / path.stem
        task = task_of(recipe)
        data = (
            data or file.data or (out / task.shards_kind if recipe.source else task.default_shards(recipe, site, None))
        )
        ways = changes(file.evaluations, "evaluations", _EVALUATION_SECTIONS, path, flags)
        longest = max((combine(site, [*base, change.layer, flags]).train.steps for change in to_run), default=0)

        def variants(layer: dict[str, Any], trusted: tuple = ()) -> list[Variant]:
            """A run's own extensions come first, so that the files that the sweep names win."""
            found = [combine(site, [{"extensions": trusted}, *base, layer, way.layer, flags]) for way in ways]
            for name in (name for way in ways for name in way.layer.get("components", ())):
                if found[0].added()[name][0].kind != "sampler":
                    raise UserError(f"{path}: `components.{name}` is no sampler, so it can vary only in `trials`.")
            return [Variant(folder_name(way.name), own) for way, own in zip(ways, found, strict=True)]

        def trained(change: Change) -> Member:
            name, own = change.name or path.stem, combine(site, [*base, change.layer, flags])
            folder = out / folder_name(name)
            # A step that only longer trials reach is for those.
            wanted = [
                way for way in variants(change.layer) if not own.train.steps < (way.recipe.sample.step or 0) <= longest
            ]
            try:
                model = task.likely_config(own, data)
                trial = to_train(name, own, wanted, data, folder / RUN, folder / SAMPLES)
                trial.check(model)
            except (UserError, ComponentError) as error:
                raise UserError(f"{path}, trial {name}: {error}") from None
            return Member(trial, folder, model, Cost.of(model, own.train), flatten(to_jsonable_python(change.layer)))

        members = list(prefetch(trained, to_run, threads=8, depth=16))
        for entry in file.runs:
            for run in find_runs(_among_runs(entry, site)):
                name = f"{entry.name}/{run.name}" if len(file.runs) > 1 and run.name != entry.name else run.name
                members.append(_existing(run, name, out / folder_name(name), variants))
        _check_folders(members, path)
        recipes = [each for m in members for evaluation in m.trial.evaluations for each in evaluation.scorings]
        refuse_idle(recipes or [recipe], [*base, *(change.layer for change in (*to_run, *ways)), flags])
        return cls(file, recipe, out, data, members)

    def sized(self, gpus: int) -> Self:
        """Give each trial as many of a node's `gpus` as it needs, so that small ones share the node."""

        def sized(member: Member) -> Member:
            ranks = fitting_ranks(member.trial.recipe, member.model, gpus) if member.trial.trains else None
            return replace(member, trial=replace(member.trial, most_ranks=ranks))

        return replace(self, members=list(map(sized, self.members))) if len(self.members) > 1 else self

    def largest_first(self) -> list[Member]:
        return sorted(self.members, key=lambda member: (member.training_gflops, member.cost.gflops), reverse=True)


def recipes_in(name: str, site: Site, flags: dict[str, Any]) -> list[Recipe]:
    """Return a recipe, or every trial and evaluation of a sweep. It reads no shards or runs."""
    path = Path(name).expanduser()
    if name in PACKAGED or not path.is_file():
        return [resolve(site, name, flags)]
    file = read_settings(SweepFile, path)
    base = [*recipe_layers(file.base, path.parent), file.given(Recipe)]
    trials = changes(file.trials, "trials", _TRIAL_SECTIONS, path, flags)
    ways = changes(file.evaluations, "evaluations", _EVALUATION_SECTIONS, path, flags)
    pairs = [*((trial, ways[0]) for trial in trials), *((trials[0], way) for way in ways)]
    return [combine(site, [*base, trial.layer, way.layer, flags]) for trial, way in pairs]


def _among_runs(entry: Location, site: Site) -> Location:
    if not isinstance(entry, Path) or entry.is_absolute():
        return entry
    in_site = site.runs / str(entry)
    if entry.exists() and in_site.exists() and entry.resolve() != in_site.resolve():
        raise UserError(f"`runs` names {entry}, which is both here and in {site.runs}. Give the whole path.")
    if not entry.exists() and not in_site.exists():
        raise UserError(f"`runs` names {entry}, but there is no {in_site}. Train that first, or give its whole path.")
    return entry if entry.exists() else in_site


def _existing(run: Run, name: str, folder: Location, variants: Callable[..., list[Variant]]) -> Member:
    """A run without the checkpoint fails in its own jobs, so that it does not hold up the others."""
    if run.settings is None:
        raise UserError(f"{run.folder} has not started training, so there is nothing to evaluate yet.")
    model, newest = run.model, _lasting_step(run.folder) or run.settings["train"]["steps"]
    ways = variants(task_of(model).layer_of(model), with_trusted(model, ()))
    data, wanted = locate(run.settings["data"]["location"]), evaluations(ways, [newest], folder / SAMPLES)
    return Member(Trial(name, ways[0].recipe, data, run.folder, wanted, trains=False), folder, model, run.cost)


def _lasting_step(run: Location) -> int | None:
    """Prefer the newest snapshot, as a live run would prune any other checkpoint before its jobs had started."""
    saved = checkpoints(run)
    snapshots = (step for step in reversed(saved) if read_json(saved[step] / MANIFEST, {}).get("snapshot"))
    return next(snapshots, max(saved, default=None))


def _check_folders(members: list[Member], path: Path) -> None:
    uses = Counter(folder_name(member.trial.name) for member in members)
    for member in members:
        name = folder_name(member.trial.name)
        if uses[name] > 1 or name in ("", "latents", "tokens"):
            raise UserError(
                f"{path}: the trial `{member.trial.name}` has no folder of its own. Give it another `name`."
            )
