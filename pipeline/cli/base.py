"""What the verbs share: where their jobs run, and how they are handed over."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import PositiveInt

from dit.models.config import ModelConfig
from infra.errors import UserError
from infra.launch import ray, stop
from infra.launch.jobs import Job, Machines, every
from infra.launch.placement import LauncherName, Placement
from infra.launch.slurm import partitions, script, this_job
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.identity.code import PACKAGES
from pipeline.settings.base import Settings
from pipeline.settings.recipe import Recipe
from pipeline.settings.site import Site, site_file


class Command(Settings):
    def run(self, site: Site) -> None:
        raise NotImplementedError


class Launched(Command):
    launcher: LauncherName | None = None
    """Where the work runs. Default: the site file's, or local; under `ray job submit`, ray."""
    nodes: PositiveInt | None = None
    """Machines for a job, under Slurm or Ray. Default: one."""
    ranks_per_node: PositiveInt | None = None
    """Processes on each. Default: one for each GPU, or one."""
    detach: bool = False
    """Under Slurm, submit and return without waiting."""
    dry_run: bool = False
    """Check the request and print what would be done, without doing it."""

    def placement(self, site: Site, nodes: int | None = None, ranks_per_node: int | None = None) -> Placement:
        """The arguments are a sweep file's, which stand between the site file and the flags."""
        launcher = self.launcher or ("ray" if ray.is_ray_job() else site.launcher)
        if self.detach and launcher != "slurm":
            raise UserError(f"--detach needs --launcher slurm. Under {launcher}, this command is what runs the jobs.")
        logs = site.slurm.logs or (site.runs if isinstance(site.runs, Path) else Path()) / "slurm"
        return Placement(
            launcher=launcher,
            nodes=self.nodes or (None if launcher == "local" else nodes or site.nodes),
            ranks_per_node=self.ranks_per_node or ranks_per_node or site.ranks_per_node,
            cpus_per_rank=site.cpus_per_rank,
            detach=self.detach,
            sbatch_options=site.slurm.for_sbatch(),
            jobs_folder=logs,
            packages=PACKAGES,
            fruitless_restarts=site.fruitless_restarts,
            stall_seconds=60 * site.stall_minutes,
            prometheus_targets=site.prometheus.targets if site.prometheus.enabled else None,
            prometheus_address=site.prometheus.address,
        )

    def launch_one(self, site: Site, make: Callable[[], Job], then: Callable[[Any], None] | None = None) -> None:
        """One stage, whose result goes to `then`. In a batch script, --launcher slurm means this job's own nodes."""
        placement = self.placement(site)
        if placement.launcher == "slurm" and this_job.is_batch_step() and not self.dry_run:
            stop.hold_back()  # until there is a job to requeue
            if self.nodes not in (None, this_job.nodes()):
                raise UserError(f"This job has {this_job.nodes()} nodes. Give --nodes to sbatch, before the script.")
            script.freeze_and_run(make(), placement, sys.argv[1:], then)
        job = make()
        from infra.launch.execute import foresee

        if self.dry_run:
            show_plan(job, foresee(placement))
            return
        results = launch([job], placement)
        if then and (result := results.get(job.name) or job.stored_result()):
            then(result)


def launch(jobs: Sequence[Job], placement: Placement) -> dict[str, Any]:
    from infra.launch.execute import execute

    for job in every(jobs):
        check_lasting(job.out)
    return execute(jobs, placement)


def check_lasting(folder: Location) -> None:
    if ray.has_working_dir() and isinstance(folder, Path) and folder.resolve().is_relative_to(Path.cwd()):
        raise UserError(
            f"{folder} is inside Ray's temporary copy of --working-dir, which Ray deletes. "
            f"Give absolute paths or s3://, as `data` and `runs` in {site_file()} or as flags."
        )


def show_plan(job: Job, machines: Machines) -> None:
    if finished := job.finished():
        say(finished)
    else:
        show_settings(job.stage, job.plan(machines).settings)


def known_gpus(placement: Placement) -> int | None:
    """Count the GPUs of a job for a forecast. None means that this machine cannot tell."""
    from infra.devices import gpu_count
    from pipeline.planning.pace import GPUS_IN_A_NODE

    if placement.launcher == "slurm":
        return partitions.resolve(placement).ranks
    per_node = placement.ranks_per_node or (gpu_count() if placement.launcher == "local" else 0)
    return (placement.nodes or 1) * (per_node or GPUS_IN_A_NODE) if per_node or placement.nodes else None


def show_forecast(recipe: Recipe, config: ModelConfig, placement: Placement) -> None:
    from pipeline.planning.forecast import forecast

    if (expected := forecast(recipe, config, known_gpus(placement))).hours >= 0.05:
        say(str(expected))


def check_without_data(recipe: Recipe, config: ModelConfig, placement: Placement, *, samples: bool) -> None:
    """Refuse what can be refused before there is any data, and print the training's settings."""
    from dit.weights.native import Description
    from infra.launch.execute import foresee
    from pipeline.tasks import task_of
    from pipeline.training.initial import Initial

    foresee(placement)
    if samples:
        task_of(recipe).foreseen_generator(recipe, config).check(recipe.sample)
    if recipe.train.init_from:
        Initial.of(recipe.train.init_from, Description(model=config, kind="ema"), recipe.extensions)
    show_training(recipe, config)


def show_training(recipe: Recipe, config: ModelConfig) -> None:
    show_settings("train", {"model": config.model_dump(mode="json"), "train": recipe.train.model_dump(mode="json")})


def show_settings(stage: str, settings: dict[str, Any]) -> None:
    print(yaml.safe_dump({stage: settings}, sort_keys=False, allow_unicode=True), end="")
