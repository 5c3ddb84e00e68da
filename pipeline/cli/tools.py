"""The verbs around the work: handing weights on, fetching them, and checking a cluster."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import PositiveInt

from infra.errors import UserError, explain, is_users_mistake
from infra.storage.files import remove_tree
from infra.telemetry.terminal import say, table
from pipeline.cli.base import Command, Launched, launch
from pipeline.cli.flags import POSITIONAL
from pipeline.settings.base import AnyPath
from pipeline.settings.recipe import Recipe
from pipeline.settings.site import Site, site_file

if TYPE_CHECKING:
    from pipeline.doctor.findings import Finding

_USUAL_RECIPE = "dit-xl2-256"
_LONGEST_SILENCE_SECONDS = 180


class Export(Command):
    """Write a model as a folder that diffusers loads without this package.

    Example: dit export runs/xl2 exported/xl2 --format diffusers
    """

    model: Annotated[AnyPath, POSITIONAL]
    """Any weights that `dit sample` takes."""
    out: Annotated[AnyPath, POSITIONAL]
    """The new folder."""
    format: Literal["diffusers"] = "diffusers"
    """A DiTPipeline, with its VAE and scheduler."""
    step: PositiveInt | None = None
    """Which of a run's checkpoints. Default: the newest."""
    ema: bool = True
    """Use the EMA weights, not the raw ones."""
    heads: PositiveInt | None = None
    """For a file in the authors' format whose width is none of the paper's."""
    dry_run: bool = False
    """Check the request without writing."""

    def run(self, site: Site) -> None:
        from pipeline.sampling.weights import fetched, identify
        from pipeline.stages.export import export

        export(identify(fetched(self.model), self.step, self.ema, self.heads), self.out, self.dry_run)


class Fetch(Recipe, Command):
    """Download every pretrained weight that a recipe or sweep needs, for nodes without internet.

    Example: dit fetch dit-xl2-256
    """

    recipe: Annotated[str, POSITIONAL]
    """A packaged recipe, or the YAML file of a recipe or sweep."""
    dry_run: bool = False
    """Only list them."""

    def run(self, site: Site) -> None:
        from pipeline.downloads import downloads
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
        findings = list(self._findings(site))
        print(table(findings, "<<<"))
        if failed := sum(finding.verdict == "FAILED" for finding in findings):
            raise UserError(f"{failed} of {len(findings)} checks failed. Each line says how to fix it.")

    def _findings(self, site: Site) -> Iterator["Finding"]:
        from infra.launch.execute import foresee
        from pipeline.doctor.findings import Finding, attempt, cached_weights, can_read, can_write, training_split
        from pipeline.doctor.job import Examine
        from pipeline.sweeps.sweep import recipes_in

        token, name, fix = uuid.uuid4().hex[:8], self.recipe or _USUAL_RECIPE, f"Correct it in {site_file()}."
        recipes, placement = recipes_in(name, site, self.given(Recipe)), self.placement(site)
        placement = replace(placement, fruitless_restarts=0, stall_seconds=_LONGEST_SILENCE_SECONDS)
        yield (
            Finding("ok", "site file", str(site_file()))
            if site_file().exists()
            else Finding("note", "site file", f"there is no {site_file()}")
        )
        inputs = {"imagenet": site.imagenet, "openwebtext": site.openwebtext}
        inputs |= {f"references.{size}": file for size, file in site.references.items()}
        read = {place: attempt(key, partial(can_read, place), fix) for key, place in inputs.items() if place}
        if site.imagenet and read[site.imagenet].verdict == "ok":
            yield attempt("imagenet", partial(training_split, site.imagenet), fix)
        data, runs = (attempt(key, partial(can_write, getattr(site, key), token), fix) for key in ("data", "runs"))
        weights = [
            each if self.recipe or each.verdict == "ok" else each._replace(verdict="note")
            for each in cached_weights(recipes, name)
        ]
        scheduler = attempt(f"launcher {placement.launcher}", lambda: f"ranks in a job: {foresee(placement).ranks}")
        yield from (*read.values(), data, runs, *weights, scheduler)
        if self.dry_run or "FAILED" in (runs.verdict, scheduler.verdict):
            return
        is_elsewhere = placement.launcher != "local"
        job = Examine(
            out=site.runs / f".doctor-{token}",
            label="check",
            inputs=tuple(place for place, found in read.items() if found.verdict == "ok" and is_elsewhere),
            scratch=site.scratch,
            recipes=(recipes, name)
            if self.recipe and is_elsewhere and all(each.verdict == "ok" for each in weights)
            else None,
        )
        try:
            job.leave_mark()
            yield from (Finding(*found) for found in launch([job], placement)[job.name])
        except Exception as error:
            advice = "If the ranks could not meet, set NCCL_SOCKET_IFNAME to a network that all nodes share."
            yield Finding("FAILED", "job", f"{explain(error)} {advice}")
        finally:
            remove_tree(job.out)
