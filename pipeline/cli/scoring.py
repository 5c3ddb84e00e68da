"""The commands that compute a score."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from pydantic import Field

from infra.launch.jobs import Job
from pipeline.cli.base import Launched
from pipeline.cli.flags import POSITIONAL
from pipeline.cli.scores import show_scores
from pipeline.settings.base import AnyPath
from pipeline.settings.extensions import ExtensionFile
from pipeline.settings.images import FidSettings
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site
from pipeline.settings.text import GenPPLSettings, NllSettings


class Scored(Launched):
    as_json: bool = Field(False, alias="json")
    """Print the score as JSON."""

    def score(self, site: Site, job: Callable[[], Job]) -> None:
        self.launch_one(site, job, then=partial(show_scores, as_json=self.as_json))


class Fid(FidSettings, Scored):
    """Score samples against a reference: FID, sFID, Inception Score, precision and recall.

    Example: dit fid samples/xl2 VIRTUAL_imagenet256_labeled.npz
    """

    samples: Annotated[AnyPath, POSITIONAL]
    """Sample shards, a folder of images or an .npz."""
    reference: Annotated[AnyPath, POSITIONAL]
    """ADM's reference .npz, or images in any of those forms."""

    def run(self, site: Site) -> None:
        settings = resolve(site, None, {"fid": self.given(FidSettings)}).fid

        def job() -> Job:
            from pipeline.stages.fid import Score

            return Score(out=self.samples, reference=self.reference, settings=settings)

        self.score(site, job)


class GenPPL(GenPPLSettings, Scored):
    """Score text samples by generative perplexity, with their entropy.

    Example: dit genppl samples/langdit
    """

    samples: Annotated[AnyPath, POSITIONAL]
    """Sample shards, or a JSON Lines file from any model."""

    def run(self, site: Site) -> None:
        settings = resolve(site, None, {"genppl": self.given(GenPPLSettings)}).genppl

        def job() -> Job:
            from pipeline.stages.genppl import GenPPL

            return GenPPL(out=self.samples, settings=settings)

        self.score(site, job)


class Nll(NllSettings, Scored):
    """Bound a text model's negative log-likelihood of the validation shards.

    Example: dit nll runs/langdit data/openwebtext-gpt2
    """

    model: Annotated[AnyPath, POSITIONAL]
    """A run or checkpoint, or LangFlow's weights as a file, a folder or a Hub name."""
    data: Annotated[AnyPath, POSITIONAL]
    """Token shards."""
    extensions: tuple[ExtensionFile, ...] = ()
    """The Python files that the model was trained with."""

    def run(self, site: Site) -> None:
        def job() -> Job:
            from pipeline.folders.weights import fetched
            from pipeline.stages.nll import Likelihood

            settings = NllSettings(**self.given(NllSettings))
            return Likelihood(out=fetched(self.model), data=self.data, settings=settings, extensions=self.extensions)

        self.score(site, job)
