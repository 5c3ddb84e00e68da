"""The verbs around the work: handing weights on, fetching them, and checking a cluster."""

from typing import Annotated, Literal

from pydantic import PositiveFloat, PositiveInt

from infra.errors import UserError, explain, is_users_mistake
from infra.telemetry.terminal import say, table
from pipeline.cli.base import Command, Launched, check_lasting
from pipeline.cli.flags import POSITIONAL
from pipeline.settings.base import AnyPath
from pipeline.settings.recipe import Recipe
from pipeline.settings.site import Site


class Export(Command):
    """Write a model as a folder that diffusers loads without this package.

    Example: dit export runs/xl2 exported/xl2 --format diffusers
    """

    model: Annotated[AnyPath, POSITIONAL]
    """Any weights that `dit sample` takes."""
    out: Annotated[AnyPath, POSITIONAL]
    """The new folder."""
    format: Literal["diffusers"] = "diffusers"
    """A pipeline with its VAE: diffusers' DiTPipeline, or for a flow model one whose code is in the folder."""
    step: PositiveInt | None = None
    """Which of a run's checkpoints. Default: the newest."""
    ema: bool = True
    """Use the EMA weights, not the raw ones."""
    ema_width: PositiveFloat | None = None
    """For a run with `posthoc_ema`: mix an EMA whose width is this share of the run."""
    heads: PositiveInt | None = None
    """For a file in the authors' format whose width is none of the paper's."""
    dry_run: bool = False
    """Check the request without writing."""

    def run(self, site: Site) -> None:
        from pipeline.folders.weights import fetched, identify
        from pipeline.stages.export import export

        weights = identify(fetched(self.model), self.step, self.ema, self.heads)
        export(weights.with_ema_width(self.ema_width), self.out, self.dry_run)


class Fetch(Recipe, Command):
    """Download every pretrained weight that a recipe or sweep needs, for nodes without internet.

    Example: dit fetch dit-xl2-256
    """

    recipe: Annotated[str, POSITIONAL]
    """A packaged recipe, or the YAML file of a recipe or sweep."""
    dry_run: bool = False
    """Only list them."""

    def run(self, site: Site) -> None:
        from pipeline.planning.downloads import downloads
        from pipeline.sweeps.sweep import recipes_in

        recipes, failures = recipes_in(self.recipe, site, self.given(Recipe)), []
        for title, fetch in downloads(recipes).items():
            try:
                say(title if self.dry_run else f"Fetching the {title}.")
                if not self.dry_run:
                    fetch()
            except Exception as error:
                if not is_users_mistake(error):
                    raise
                failures.append(explain(error))
        if failures:
            raise UserError("\n".join(failures))


class Doctor(Recipe, Launched):
    """Check storage, weights and the scheduler, and then the devices and a collective in a short job.

    Example: dit doctor dit-xl2-256 --launcher slurm --nodes 2
    """

    recipe: Annotated[str | None, POSITIONAL] = None
    """A recipe or sweep, whose weights every node must have. Without one, dit-xl2-256's are only noted."""

    def run(self, site: Site) -> None:
        if self.detach:
            raise UserError("The doctor must wait for its job to say what it found. Leave --detach out.")
        from pipeline.doctor.round import examine

        check_lasting(site.runs)
        findings = list(examine(site, self.recipe, self.given(Recipe), self.placement(site), dry_run=self.dry_run))
        print(table(findings, "<<<"))
        if failed := sum(finding.verdict == "FAILED" for finding in findings):
            raise UserError(f"{failed} of {len(findings)} checks failed. Each line says how to fix it.")
