"""The verbs of single stages. Each class is a verb's arguments, its docstring is the help, and `run` makes its job."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from infra.errors import UserError
from infra.launch.jobs import Job
from infra.telemetry.terminal import say
from pipeline.cli.base import Launched, check_without_data, show_forecast
from pipeline.cli.flags import POSITIONAL
from pipeline.folders.manifests import MANIFEST
from pipeline.folders.output import RUN, SAMPLES, run_name
from pipeline.settings.base import AnyPath
from pipeline.settings.extensions import Extensible
from pipeline.settings.images import EncodeSettings, FidSettings, ImageSize
from pipeline.settings.recipe import Recipe, resolve
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.site import EMBEDDED_SIZE, EMBEDDED_SOURCE, Site, site_file
from pipeline.settings.text import (
    EMBEDDED_PROSE,
    GenPPLSettings,
    LangDiTSettings,
    TokenizeSettings,
)
from pipeline.settings.training import ModelSettings, TrainSettings


class Encode(EncodeSettings, Extensible, Launched):
    """Turn images into latent shards.

    Example: dit encode /datasets/imagenet/train data/imagenet-256
    """

    source: Annotated[AnyPath | None, POSITIONAL] = None
    """A folder, tar, zip or Parquet file of images. Default: the site file's ImageNet, or else the embedded sample."""
    out: Annotated[AnyPath | None, POSITIONAL] = None
    """Where the shards go. Default: NAME-SIZE in the site's data folder."""

    def run(self, site: Site) -> None:
        source = self.source or site.imagenet or EMBEDDED_SOURCE
        flags = ({"size": EMBEDDED_SIZE} if source == EMBEDDED_SOURCE else {}) | self.given(EncodeSettings)
        settings = resolve(site, None, {"encode": flags}).encode

        def job() -> Job:
            from pipeline.stages.encode import Encode

            out = self.out or site.latents_folder(source, settings)
            return Encode.of(source, out, settings, self)

        self.launch_one(site, job)
        if not (self.source or site.imagenet):
            say(
                "No source was given, so that is the embedded Fashion-MNIST sample. For ImageNet, run\n"
                "  make encode-latents SOURCE=/path/to/imagenet/train\n"
                f"or put `imagenet: /path/to/imagenet/train` in {site_file()}"
            )


class Tokenize(TokenizeSettings, Launched):
    """Turn documents into token shards.

    Example: dit tokenize /datasets/openwebtext data/openwebtext-gpt2
    """

    source: Annotated[AnyPath | None, POSITIONAL] = None
    """A text, JSON Lines, Parquet or tar file, or a folder. Default: the site's OpenWebText, or the embedded prose."""
    out: Annotated[AnyPath | None, POSITIONAL] = None
    """Where the shards go. Default: NAME-TOKENIZER in the site's data folder."""

    def run(self, site: Site) -> None:
        source = self.source or site.openwebtext or EMBEDDED_PROSE
        settings = resolve(site, None, {"tokenize": self.given(TokenizeSettings)}).tokenize

        def job() -> Job:
            from pipeline.stages.tokenize import Tokenize

            return Tokenize.of(source, self.out or site.tokens_folder(source, settings.tokenizer), settings)

        self.launch_one(site, job)
        if not (self.source or site.openwebtext):
            say(f"No source was given, so that is the embedded prose. Give one, or set `openwebtext:` in {site_file()}")


class Train(TrainSettings, Extensible, Launched):
    """Train a model on latent or token shards, or resume its run.

    Example: dit train dit-xl2-256 --data data/imagenet-256 --out runs/xl2
    """

    recipe: Annotated[str, POSITIONAL]
    """A YAML file, or a packaged recipe such as dit-xl2-256 or langdit-owt. It overrides the defaults shown here."""
    data: AnyPath | None = None
    """The shards. Default: where `dit encode` or `dit tokenize` puts the recipe's source."""
    out: AnyPath | None = None
    """The run's folder. Default: RECIPE/run in the site's runs folder."""
    size: ImageSize | None = None
    """The image size that the shards must have. Default: the recipe's `encode.size`."""
    tokenizer: str | None = None
    """The tokenizer that the shards must have. Default: the recipe's `tokenize.tokenizer`."""
    model: ModelSettings = ModelSettings()
    langdit: LangDiTSettings = LangDiTSettings()
    sample: SampleSettings = SampleSettings()
    fid: FidSettings = FidSettings()
    genppl: GenPPLSettings = GenPPLSettings()

    def run(self, site: Site) -> None:
        flags = {"train": self.given(TrainSettings)} | self.given(Recipe)
        for section, shared in (("encode", "size"), ("tokenize", "tokenizer")):
            flags[section] = {shared: getattr(self, shared)} if getattr(self, shared) else {}

        def resolved() -> Recipe:
            recipe = resolve(site, self.recipe, flags)
            if not recipe.train.score_every and (idle := {"sample", "fid", "genppl"} & self.model_fields_set):
                raise UserError(
                    f"The --{min(idle)} flags need --score-every, so they would do nothing. Leave them out."
                )
            return recipe

        def job() -> Job:
            from pipeline.planning.trials import Trial, Variant, to_train
            from pipeline.stages.chains import Chains, check_references
            from pipeline.tasks import task_of

            recipe = resolved()
            data = self.data or task_of(recipe).default_shards(recipe, site, recipe.source)
            name = run_name(out := self.out or site.runs / Path(self.recipe).stem / RUN)
            trial = Trial(name, recipe, data, out, [])
            if recipe.train.score_every:
                trial = to_train(name, recipe, [Variant("", recipe)], data, out, out / SAMPLES)
            (train,) = Chains(site).of(trial, submits_last=True)
            if trial.evaluations and (data / MANIFEST).is_file():
                trial.check(train.model)  # type: ignore[attr-defined]
            check_references([trial], [train], thorough=not self.dry_run)
            return train

        if not self.dry_run:
            return self.launch_one(site, job)
        from pipeline.tasks import task_of

        task, placement = task_of(recipe := resolved()), self.placement(site)
        data = self.data or task.default_shards(recipe, site, recipe.source)
        if self.data or data.exists():
            self.launch_one(site, job)
        else:
            say(f"{data} is not made yet, so the data is not checked.")
            check_without_data(
                recipe, task.likely_config(recipe, data), placement, samples=bool(recipe.train.score_every)
            )
        show_forecast(recipe, task.likely_config(recipe, data), placement)


class Sample(SampleSettings, Extensible, Launched):
    """Export sample shards, of images or text, and a preview.

    Example: dit sample runs/xl2 samples/xl2 --protocol dit-guided
    """

    model: Annotated[AnyPath, POSITIONAL]
    """A run or checkpoint, or the DiT authors' or LangFlow's weights as a file, a folder or a Hub name."""
    out: Annotated[AnyPath, POSITIONAL]
    """Where the samples go."""

    def run(self, site: Site) -> None:
        settings = resolve(site, None, {"sample": self.given(SampleSettings)}).sample

        def job() -> Job:
            from pipeline.folders.weights import fetched
            from pipeline.stages.sample import Sample, pin_step

            model = fetched(self.model)
            pinned = pin_step(model, self.out, settings)
            sample = Sample(out=self.out, model=model, settings=pinned, extensions=Extensible(**self.given(Extensible)))
            sample.generator.check(pinned)
            if idle := self.components.keys() - {sample.generator.sampler(pinned).name}:
                raise UserError(f"`components.{min(idle)}` is not the sampler, so it would do nothing. Leave it out.")
            extensions = sample.generator.extensions  # These include the model's own, which so are frozen with the job.
            pinned = SampleSettings(**sample.generator.defaults | pinned.given())
            return replace(sample, settings=pinned, extensions=extensions)

        self.launch_one(site, job)
