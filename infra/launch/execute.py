"""The entry point, which runs jobs with the launcher that a placement names."""

from collections.abc import Sequence
from typing import Any

from infra.launch.driver import run_jobs
from infra.launch.jobs import Job, download_inputs, every, unfinished
from infra.launch.launcher import Launcher, Machines
from infra.launch.local import LocalLauncher
from infra.launch.placement import Placement
from infra.launch.slurm.submission import Submitter, submit_and_wait
from infra.storage.s3 import S3Path


def execute(jobs: Sequence[Job], placement: Placement) -> dict[str, Any]:
    """Run the jobs that are not finished, and return their results by job name."""
    for bucket in {job.out.bucket: job.out for job in every(jobs) if isinstance(job.out, S3Path)}.values():
        bucket.is_dir()  # a wrong key or bucket of the last job must fail now, and not in two weeks
    if not (jobs := list(unfinished(jobs))):
        return {}
    download_inputs(every(follower for job in jobs for follower in job.followers))
    return submit_and_wait(jobs, placement) if placement.launcher == "slurm" else run_jobs(jobs, _launcher(placement))


def foresee(placement: Placement) -> Machines:
    """Return the machines that a job would get, or refuse a request that the cluster can never meet."""
    return Submitter(placement).machines if placement.launcher == "slurm" else _launcher(placement).machines


def _launcher(placement: Placement) -> Launcher:
    if placement.launcher == "ray":
        from infra.launch.ray.cluster import RayLauncher

        return RayLauncher.create(placement)
    return LocalLauncher.create(placement)
