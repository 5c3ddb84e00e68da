"""The verbs. Each class is a verb's arguments, its docstring is the help, and `run` hands over to the stage."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from infra.errors import UserError
from infra.telemetry.terminal import say
from pipeline.cli.flags import POSITIONAL
from pipeline.cli.scores import show_scores
from pipeline.settings.base import LocalPath, Settings
from pipeline.settings.recipe import Recipe, resolve
from pipeline.settings.site import EMBEDDED_SIZE, EMBEDDED_SOURCE, Site, site_file
from pipeline.settings.stages import (
    EncodeSettings,
    FidSettings,
    ImageSize,
    ModelSettings,
    SampleSettings,
    TrainSettings,
)

if TYPE_CHECKING:
    from pipeline.stages.options import Options


class Command(Settings):
    dry_run: bool = False
    """Check the request and print the resolved settings, without doing the work."""

    def run(self, site: Site) -> None:
        raise NotImplementedError


class Launched(Command):
    ranks_per_node: PositiveInt | None = None
    """Processes to start. Default: one for each GPU, or one."""

    def options(self, site: Site) -> Options:
        from pipeline.stages.options import Options

        return Options(self.ranks_per_node or site.ranks_per_node, self.dry_run)


class Run(Recipe, Launched):
    """Encode, train, sample and score, doing only what is not done yet.

    Example: dit run quickstart --out runs/quickstart
    """

    recipe: Annotated[str, POSITIONAL]
    """A YAML file, or one of quickstart, dit-xl2-256 and dit-xl2-512."""
    out: LocalPath | None = None
    """Gets latents/, run/ and samples/. Default: the recipe's name in the site's runs folder."""
    data: LocalPath | None = None
    """Where the latent shards are or go. Default: OUT/latents, or for the site's ImageNet its data folder."""
    as_json: bool = Field(False, alias="json")
    """Print the score as JSON."""

    def run(self, site: Site) -> None:
        recipe = resolve(site, self.recipe, self.given(Recipe))
        source = recipe.source or site.imagenet
        if source is None:
            raise UserError(f"The recipe names no source. Give --source, or set `imagenet:` in {site_file()}.")
        out = self.out or site.runs / Path(self.recipe).stem
        data = self.data or (out / "latents" if recipe.source else site.latents_folder(None, recipe.encode.size))
        from pipeline.stages.run import run

        show_scores(run(recipe, source, data, out, self.options(site)), self.as_json)


class Encode(EncodeSettings, Launched):
    """Turn class folders of images into latent shards.

    Example: dit encode /datasets/imagenet/train data/imagenet-256
    """

    source: Annotated[LocalPath | None, POSITIONAL] = None
    """A folder with one folder for each class. Default: the site file's ImageNet, or else the embedded sample."""
    out: Annotated[LocalPath | None, POSITIONAL] = None
    """Where the shards go. Default: NAME-SIZE in the site's data folder."""

    def run(self, site: Site) -> None:
        source = self.source or site.imagenet or EMBEDDED_SOURCE
        flags = ({"size": EMBEDDED_SIZE} if source == EMBEDDED_SOURCE else {}) | self.given(EncodeSettings)
        settings = resolve(site, None, {"encode": flags}).encode
        from pipeline.sources.folders import open_source
        from pipeline.stages.encode import encode

        encode(
            open_source(source), self.out or site.latents_folder(source, settings.size), settings, self.options(site)
        )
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
    data: LocalPath | None = None
    """The latent shards. Default: where `dit encode` puts the recipe's source."""
    out: LocalPath | None = None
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
        from pipeline.stages.train import train

        train(recipe, data, self.out or site.runs / Path(self.recipe).stem / "run", self.options(site))


class Sample(SampleSettings, Launched):
    """Export sample shards and a preview grid.

    Example: dit sample runs/xl2 samples/xl2 --protocol dit-guided
    """

    model: Annotated[LocalPath, POSITIONAL]
    """A run, one of its checkpoints, or a weights file, ours or the DiT authors'."""
    out: Annotated[LocalPath, POSITIONAL]
    """Where the samples go."""

    def run(self, site: Site) -> None:
        settings = resolve(site, None, {"sample": self.given(SampleSettings)}).sample
        from pipeline.stages.sample import sample

        sample(self.model, self.out, settings, self.options(site))


class Fid(FidSettings, Command):
    """Score samples against a reference: FID, sFID, Inception Score, precision and recall.

    Example: dit fid samples/xl2 VIRTUAL_imagenet256_labeled.npz
    """

    samples: Annotated[LocalPath, POSITIONAL]
    """Sample shards, a folder of images or an .npz."""
    reference: Annotated[LocalPath, POSITIONAL]
    """ADM's reference .npz, or images in any of those forms."""
    as_json: bool = Field(False, alias="json")
    """Print the score as JSON."""

    def run(self, site: Site) -> None:
        settings = resolve(site, None, {"fid": self.given(FidSettings)}).fid
        from pipeline.stages.fid import fid
        from pipeline.stages.options import Options

        show_scores(fid(self.samples, self.reference, settings, Options(dry_run=self.dry_run)), self.as_json)


COMMANDS: dict[str, type[Command]] = {"run": Run, "encode": Encode, "train": Train, "sample": Sample, "fid": Fid}
