"""The verbs of single stages. Each class is a verb's arguments, its docstring is the help, and `run` makes its job."""

from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from infra.launch.jobs import Job
from infra.telemetry.terminal import say
from pipeline.cli.base import Launched
from pipeline.cli.flags import POSITIONAL
from pipeline.cli.scores import show_scores
from pipeline.folders import SAMPLES
from pipeline.results.scores import RUN
from pipeline.settings.base import AnyPath
from pipeline.settings.recipe import resolve
from pipeline.settings.site import EMBEDDED_SIZE, EMBEDDED_SOURCE, Site, site_file
from pipeline.settings.stages import (
    EncodeSettings,
    FidSettings,
    ImageSize,
    ModelSettings,
    SampleSettings,
    TrainSettings,
)
from pipeline.trials import Trial, Variant, to_train


class Encode(EncodeSettings, Launched):
    """Turn class folders of images into latent shards.

    Example: dit encode /datasets/imagenet/train data/imagenet-256
    """

    source: Annotated[AnyPath | None, POSITIONAL] = None
    """A folder with one folder for each class. Default: the site file's ImageNet, or else the embedded sample."""
    out: Annotated[AnyPath | None, POSITIONAL] = None
    """Where the shards go. Default: NAME-SIZE in the site's data folder."""

    def run(self, site: Site) -> None:
        source = self.source or site.imagenet or EMBEDDED_SOURCE
        flags = ({"size": EMBEDDED_SIZE} if source == EMBEDDED_SOURCE else {}) | self.given(EncodeSettings)
        settings = resolve(site, None, {"encode": flags}).encode

        def job() -> Job:
            from pipeline.sources.folders import open_source
            from pipeline.stages.encode import Encode

            return Encode.of(open_source(source), self.out or site.latents_folder(source, settings.size), settings)

        self.launch_one(site, job)
        if not (self.source or site.imagenet):
            say(
                "No source was given, so that is the embedded Fashion-MNIST sample. For ImageNet, run\n"
                "  make encode-latents SOURCE=/path/to/imagenet/train\n"
                f"or put `imagenet: /path/to/imagenet/train` in {site_file()}"
            )


class Train(TrainSettings, Launched):
    """Train a model on latent shards, or resume its run.

    Example: dit train dit-xl2-256 --data data/imagenet-256 --out runs/xl2
    """

    recipe: Annotated[str, POSITIONAL]
    """A YAML file, or one of quickstart, dit-xl2-256 and dit-xl2-512. It overrides the defaults shown here."""
    data: AnyPath | None = None
    """The latent shards. Default: where `dit encode` puts the recipe's source."""
    out: AnyPath | None = None
    """The run's folder. Default: RECIPE/run in the site's runs folder."""
    size: ImageSize | None = None
    """The image size that the shards must have. Default: the recipe's `encode.size`."""
    model: ModelSettings = ModelSettings()

    def run(self, site: Site) -> None:
        flags = {"train": self.given(TrainSettings), "model": self.model.given(), "encode": {}}
        if self.size:
            flags["encode"]["size"] = self.size
        recipe = resolve(site, self.recipe, flags)
        data = self.data or site.latents_folder(recipe.source, recipe.encode.size)
        out = self.out or site.runs / Path(self.recipe).stem / RUN
        name = out.parent.name if out.name == RUN else out.name

        def job() -> Job:
            from pipeline.stages.chains import Chains, check_references

            trial = Trial(name, recipe, data, out, [])
            if recipe.train.score_every:
                trial = to_train(name, recipe, [Variant("", recipe)], data, out, out / SAMPLES)
            (train,) = Chains(site).of(trial, submits_last=True)
            check_references([trial], [train], thorough=not self.dry_run)
            return train

        self.launch_one(site, job)


class Sample(SampleSettings, Launched):
    """Export sample shards and a preview grid.

    Example: dit sample runs/xl2 samples/xl2 --protocol dit-guided
    """

    model: Annotated[AnyPath, POSITIONAL]
    """A run, one of its checkpoints, or a weights file, ours or the DiT authors'."""
    out: Annotated[AnyPath, POSITIONAL]
    """Where the samples go."""

    def run(self, site: Site) -> None:
        settings = resolve(site, None, {"sample": self.given(SampleSettings)}).sample

        def job() -> Job:
            from pipeline.stages.sample import Sample, pin_step

            return Sample(out=self.out, model=self.model, settings=pin_step(self.model, self.out, settings))

        self.launch_one(site, job)


class Fid(FidSettings, Launched):
    """Score samples against a reference: FID, sFID, Inception Score, precision and recall.

    Example: dit fid samples/xl2 VIRTUAL_imagenet256_labeled.npz
    """

    samples: Annotated[AnyPath, POSITIONAL]
    """Sample shards, a folder of images or an .npz."""
    reference: Annotated[AnyPath, POSITIONAL]
    """ADM's reference .npz, or images in any of those forms."""
    as_json: bool = Field(False, alias="json")
    """Print the score as JSON."""

    def run(self, site: Site) -> None:
        settings = resolve(site, None, {"fid": self.given(FidSettings)}).fid

        def job() -> Job:
            from pipeline.stages.fid import Score

            return Score(out=self.samples, reference=self.reference, settings=settings)

        self.launch_one(site, job, then=partial(show_scores, as_json=self.as_json))
