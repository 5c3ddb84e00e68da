"""Trials as trees of jobs: make shards, then train, and for each chosen checkpoint sample, then score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from dit.weights.native import checkpoint_folder
from infra.errors import UserError
from infra.launch.jobs import Job, every
from infra.storage.files import Location
from pipeline.folders.manifests import MANIFEST
from pipeline.folders.output import check_outside
from pipeline.planning.trials import Evaluation, Trial
from pipeline.scoring.networks import Network
from pipeline.settings.extensions import Extensible
from pipeline.settings.site import Site
from pipeline.stages.fid import Score, open_reference, uses_stored_statistics
from pipeline.stages.sample import Sample
from pipeline.stages.train import Train
from pipeline.tasks import task_of


@dataclass(frozen=True)
class Chains:
    site: Site
    source: Location | None = None
    """The source of the shards, if those may not exist yet."""
    report: Location | None = None

    def of(self, trial: Trial, *, submits_last: bool = False) -> list[Job]:
        """With `submits_last`, the trainer starts even the last evaluation, which otherwise is queued behind it."""
        recipe = trial.recipe
        followers = []
        for evaluation in trial.evaluations:
            job = self._evaluate(trial, evaluation)
            if trial.trains and (submits_last or evaluation.step != recipe.train.steps):
                job = replace(job, needs=checkpoint_folder(trial.run, evaluation.step) / MANIFEST)
            followers.append(job)
        if not trial.trains:
            return followers
        train = Train(
            out=trial.run,
            label=trial.name,
            data=trial.data,
            recipe=recipe.for_training(),
            scratch=self.site.scratch,
            most_ranks=trial.most_ranks,
            followers=tuple(followers),
        )
        return [train]

    def _evaluate(self, trial: Trial, evaluation: Evaluation) -> Job:
        label, samples, task = f"{trial.name} {evaluation.name}".strip(), evaluation.samples, task_of(trial.recipe)
        shared: dict[str, Any] = {"out": samples, "label": label, "is_awaited": False, "report": self.report}
        scores = (task.score(recipe, trial.data, self.site, self.source, **shared) for recipe in evaluation.scorings)
        decoder = task.decoder(recipe := evaluation.scorings[0], trial.data, trains=trial.trains)
        return Sample(
            out=samples,
            label=label,
            model=trial.run,
            settings=evaluation.settings,
            extensions=Extensible(extensions=recipe.extensions, components=recipe.components),
            foreseen_downloads=[decoder] if decoder else [],
            followers=tuple(scores),
        )


def check_references(trials: Sequence[Trial], jobs: Sequence[Job], *, thorough: bool) -> None:
    """What scoring would refuse is refused now, and not after weeks of training. `thorough` may download weights."""
    sizes = {evaluation.samples: trial.recipe.encode.size for trial in trials for evaluation in trial.evaluations}
    scores = [job for job in every(jobs) if isinstance(job, Score)]
    for images, trial in product({job.reference for job in scores}, trials):
        check_outside(trial.run, images)
    for source in {job.reference for job in scores if job.encoded_as}:
        if not (str(source).startswith("embedded:") or source.exists()):
            raise UserError(f"{source}, which the samples would be scored against, does not exist. Give a `reference`.")
    for location, settings, size in {(j.reference, j.settings, sizes[j.out]) for j in scores if not j.encoded_as}:
        reference = open_reference(location, size, settings.reference_split)
        if thorough:
            uses_stored_statistics(reference, Network.fetch(settings))
            reference.check(settings.reference_count or reference.count)
