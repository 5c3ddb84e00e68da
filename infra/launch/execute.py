"""The way in: jobs and a placement to results."""

import os
from collections.abc import Sequence
from typing import Any

from infra.devices import Hardware
from infra.launch.driver import Pool, drive
from infra.launch.jobs import Job, Machines, every, fetch, unfinished
from infra.launch.local import LocalPool
from infra.launch.placement import Placement
from infra.launch.slurm import partitions, submission
from infra.storage.s3 import S3Path


def execute(jobs: Sequence[Job], placement: Placement) -> dict[str, Any]:
    """Do what is not finished, and give the results by job name."""
    for bucket in {job.out.bucket: job.out for job in every(jobs) if isinstance(job.out, S3Path)}.values():
        bucket.is_dir()  # a wrong key or bucket of the last job is an error now, and not in two weeks
    if not (jobs := list(unfinished(jobs))):
        return {}
    fetch(every(follower for job in jobs for follower in job.followers))
    if placement.launcher == "slurm":
        return submission.submit_and_follow(jobs, placement, foresee(placement))
    return drive(jobs, _pool(placement), placement)


def foresee(placement: Placement) -> Machines:
    """What a job would get. It refuses a request that the cluster can never meet."""
    if placement.launcher == "slurm":
        request = partitions.resolve(placement)
        return Machines(request.ranks, Hardware.typical(gpu=request.has_gpus))
    pool = _pool(placement)
    return Machines(pool.ranks, pool.likely_hardware())


def _pool(placement: Placement) -> Pool:
    if placement.launcher == "ray":
        from infra.launch.ray.cluster import RayPool

        return RayPool(placement)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo"  # these ranks share a machine, so nothing need listen beyond it
    return LocalPool(placement)
