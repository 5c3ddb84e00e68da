"""Run the checks in order: first on this machine, and then on the nodes if a job can be launched."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dit.errors import NotFetched
from infra.errors import UserError, explain
from infra.launch.execute import execute, foresee
from infra.launch.placement import Placement
from infra.storage.files import remove_tree
from pipeline.doctor.findings import Finding, attempt, cached_weights, can_read, can_write, training_split
from pipeline.doctor.job import Examine
from pipeline.folders.manifests import MANIFEST
from pipeline.planning.pace import Pace
from pipeline.settings.recipe import Recipe
from pipeline.settings.site import Site, site_file
from pipeline.sweeps.sweep import recipes_in
from pipeline.tasks import task_of

_USUAL_RECIPE = "dit-xl2-256"
_LONGEST_SILENCE_SECONDS = 180


def examine(
    site: Site, recipe: str | None, flags: dict[str, Any], placement: Placement, *, dry_run: bool
) -> Iterator[Finding]:
    token, name, fix = uuid.uuid4().hex[:8], recipe or _USUAL_RECIPE, f"Correct it in {site_file()}."
    recipes = recipes_in(name, site, flags)
    if site_file().exists():
        yield Finding("ok", "site file", str(site_file()))
    else:
        yield Finding("note", "site file", f"there is no {site_file()}")

    inputs = {"imagenet": site.imagenet, "openwebtext": site.openwebtext}
    inputs |= {f"references.{size}": file for size, file in site.references.items()}
    read = {place: attempt(key, partial(can_read, place), fix) for key, place in inputs.items() if place}
    readable = tuple(place for place, found in read.items() if found.verdict == "ok")
    yield from read.values()
    if site.imagenet and site.imagenet in readable:
        yield attempt("imagenet", partial(training_split, site.imagenet), fix)
    yield attempt("data", partial(can_write, site.data, token), fix)
    yield (runs := attempt("runs", partial(can_write, site.runs, token), fix))

    if recipe and not recipes[0].source:
        shards = task_of(recipes[0]).default_shards(recipes[0], site, None)
        found = attempt("shards", partial(can_read, shards / MANIFEST))
        missing = f"{shards} is not made yet. `dit run` makes it, but `dit train` needs it."
        yield found if found.verdict == "ok" else Finding("note", "shards", missing)

    weights = list(cached_weights(recipes, name))
    yield from (each if recipe or each.verdict == "ok" else each._replace(verdict="note") for each in weights)
    scheduler = attempt(f"launcher {placement.launcher}", lambda: f"ranks in a job: {foresee(placement).ranks}")
    yield scheduler
    if dry_run or "FAILED" in (runs.verdict, scheduler.verdict):
        return

    is_elsewhere, has_weights = placement.launcher != "local", all(each.verdict == "ok" for each in weights)
    job = Examine(
        out=site.runs / f".doctor-{token}",
        label="check",
        inputs=readable if is_elsewhere else (),
        scratch=site.scratch,
        recipes=(recipes, name) if recipe and is_elsewhere and has_weights else None,
        pace=max(filter(None, (_pace(each, site) for each in recipes)), key=lambda x: x.flop, default=None)
        if recipe and is_elsewhere
        else None,
    )
    yield from _on_nodes(job, replace(placement, fruitless_restarts=0, stall_seconds=_LONGEST_SILENCE_SECONDS))


def _pace(recipe: Recipe, site: Site) -> Pace | None:
    """A recipe whose model cannot be told yet, as a sweep's of existing runs, gets no advice."""
    with suppress(UserError, NotFetched):
        task = task_of(recipe)
        return Pace.of(task.likely_config(recipe, task.default_shards(recipe, site, recipe.source)), recipe.train)
    return None


def _on_nodes(job: Examine, placement: Placement) -> Iterator[Finding]:
    try:
        job.leave_mark()
        yield from (Finding(*found) for found in execute([job], placement)[job.name])
    except Exception as error:
        advice = "If the ranks could not meet, set NCCL_SOCKET_IFNAME to a network that all nodes share."
        yield Finding("FAILED", "job", f"{explain(error)} {advice}")
    finally:
        remove_tree(job.out)
