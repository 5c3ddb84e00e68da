"""Trials as trees of jobs: make shards, then train, and for each chosen checkpoint sample, then score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from dit.weights.native import Latents, checkpoint_folder
from infra.errors import UserError
from infra.launch.jobs import Job, every
from infra.storage.files import Location, locate
from pipeline.folders.manifests import MANIFEST
from pipeline.folders.output import check_outside
from pipeline.identity.networks import find_tokenizer, find_vae
from pipeline.planning.costs import Config
from pipeline.planning.trials import Evaluation, Trial
from pipeline.sampling.decoders import choose_decoder, fetch_decoder
from pipeline.sampling.text import fetch_tokenizer
from pipeline.scoring.networks import Network
from pipeline.settings.recipe import Recipe
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.site import Site
from pipeline.shards import latents
from pipeline.shards.format import ShardManifest
from pipeline.stages.encode import Encode
from pipeline.stages.fid import Score, open_reference, uses_stored_statistics
from pipeline.stages.genppl import GenPPL
from pipeline.stages.sample import Sample
from pipeline.stages.tokenize import Tokenize
from pipeline.stages.train import Train


@dataclass(frozen=True)
class Chains:
    site: Site
    source: Location | None = None
    """Of the latents, if those may not exist yet."""
    report: Location | None = None

    def of(self, trial: Trial, *, submits_last: bool = False) -> list[Job]:
        """With `submits_last`, the trainer starts even the last evaluation, which otherwise is queued behind it."""
        recipe = trial.recipe
        followers = []
        shards = _shards_of(trial) if trial.evaluations else None
        for evaluation in trial.evaluations:
            job = self._evaluate(trial, evaluation, _decoder(trial, evaluation.settings, shards))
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
            followers=tuple(followers),
        )
        return [train]

    def _evaluate(self, trial: Trial, evaluation: Evaluation, decoder: str | None) -> Job:
        label, samples = f"{trial.name} {evaluation.name}".strip(), evaluation.samples
        shared: dict[str, Any] = {"out": samples, "label": label, "is_awaited": False, "report": self.report}
        scores: list[Job] = []
        for recipe in evaluation.scorings:
            if trial.recipe.is_text:
                scores.append(GenPPL(settings=recipe.genppl, **shared))
                continue
            if recipe.fid.size not in (None, trial.recipe.encode.size):
                raise UserError("`fid.size` crops only image folders, and these are samples. Leave it out.")
            reference, is_source = self._reference(trial, recipe)
            encoded_as = trial.data if is_source else None
            scores.append(Score(reference=reference, settings=recipe.fid, encoded_as=encoded_as, **shared))
        fetch = fetch_tokenizer if trial.recipe.is_text else fetch_decoder
        return Sample(
            out=samples,
            label=label,
            model=trial.run,
            settings=evaluation.settings,
            foreseen_downloads=[(fetch, decoder)] if decoder else [],
            followers=tuple(scores),
        )

    def _reference(self, trial: Trial, recipe: Recipe) -> tuple[Location, bool]:
        """The recipe's; or for ImageNet the site's; or else the images that the run was trained on."""
        site, size = self.site, trial.recipe.encode.size
        if recipe.reference:
            return recipe.reference, False
        if size in site.references and trial.data.resolve() == site.latents_folder(None, size).resolve():
            return site.references[size], False
        source = self.source or locate(ShardManifest.read(trial.data, "latents").settings["source"]["location"])
        if size in site.references and site.imagenet and source.resolve() == site.imagenet.resolve():
            return site.references[size], False
        return source, True


def _shards_of(trial: Trial) -> ShardManifest | None:
    if not (trial.data / MANIFEST).is_file():
        return None
    return ShardManifest.read(trial.data, "tokens" if trial.recipe.is_text else "latents")


def _decoder(trial: Trial, settings: SampleSettings, shards: ShardManifest | None) -> str | None:
    """The VAE or tokenizer that sampling will need. Shards that someone else made do not bring it along."""
    if trial.recipe.is_text:
        return settings.decoder or (find_tokenizer(shards.settings["tokenizer"], trial.data) if shards else None)
    if shards:
        return choose_decoder(settings, find_vae(latents.described(shards), trial.data))
    return choose_decoder(settings, Latents(vae=trial.recipe.encode.vae)) if trial.trains else settings.decoder


def prepare(recipe: Recipe, source: Location, data: Location) -> tuple[Job, Config]:
    """The job that makes a recipe's shards, and the model that they will give."""
    if recipe.is_text:
        tokenize = Tokenize.of(source, data, recipe.tokenize)
        return tokenize, recipe.langdit.config(tokenize.recorded["vocabulary"])
    encode = Encode.of(source, data, recipe.encode)
    return encode, recipe.model.config(recipe.encode.size, len(encode.source.classes))


def labels_in(job: Job) -> set[int] | None:
    return {entry.label for entry in job.source.entries} if isinstance(job, Encode) else None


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
