"""Submits jobs: pieces as a job array, and followers with --dependency. Slurm's queue alone records what is running."""

import hashlib
import json
import os
import pickle
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from infra.devices import Hardware
from infra.errors import UserError, is_users_mistake
from infra.launch.jobs import Failures, Job, download_inputs, every, raise_failures
from infra.launch.launcher import Machines
from infra.launch.placement import Placement
from infra.launch.slurm import partitions, queue
from infra.launch.slurm.monitor import SUBMITTED, JobMonitor
from infra.storage import lease
from infra.storage.files import read_json, remove_tree, write_bytes, write_json
from infra.telemetry.terminal import say

_FOLLOWERS = "followers.json"
_JOB_VARIABLES = ("SLURM_", "SLURMD_", "SRUN_", "SBATCH_", "SUBMITIT_")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
"""These are kept, because sbatch must reach the same cluster as squeue and sinfo."""


def submit_and_wait(jobs: Sequence[Job], placement: Placement) -> dict[str, Any]:
    failures: Failures = []
    submitter, submitted = Submitter(placement), []
    machines, monitor = submitter.machines, JobMonitor(jobs, submitter.folder)
    for job in jobs:
        try:
            job.plan(machines._replace(ranks=job.ranks_among(machines.ranks)))
            download_inputs([job])
            submitter.submit(job)
            submitted.append(job)
        except Exception as error:
            if len(jobs) == 1 or not is_users_mistake(error):
                raise
            say(f"Not submitted: {job.title}. {error}")
            failures.append((job, error))
    results: dict[str, Any] = {}
    if submitted and not placement.detach:
        monitor.wait()
        results = monitor.results(submitted, failures)
    raise_failures(failures, jobs)
    return results


class Submitter:
    def __init__(self, placement: Placement) -> None:
        self.folder = placement.jobs_folder.absolute()
        self._placement = replace(placement, jobs_folder=self.folder)

    @property
    def machines(self) -> Machines:
        return Machines(self._request.ranks, Hardware.typical(gpu=self._request.has_gpus))

    def submit(self, job: Job, after: str | None = None) -> None:
        """Submit a job, and those of its followers that need no file. The running job submits the others itself."""
        if number := self._already_queued(job):
            self._submit_new_followers(job)
        elif job.owns_folder and lease.seems_held(job.out):
            raise UserError(f"{job.out} is in use by a running job. Stop that job, or choose another folder.")
        else:
            number = self._send(job, after, job.uses_gpu)
        # Slurm never forgets that an array's task was evicted, so after an array, `afterok` might never come.
        condition = "afterany" if self._tasks(job) > 1 else "afterok"
        for follower in job.followers:
            if not follower.needs:
                self.submit(follower, after=f"{condition}:{number}")

    def _submit_new_followers(self, job: Job) -> None:
        """The queued job knows only the followers that it was submitted with, and tries each only once."""
        known, later = read_json(self.folder / job.name / _FOLLOWERS, []), []
        for follower in job.followers:
            if follower.needs and follower.needs.is_file():
                self.submit(follower)
            elif follower.needs and not {each.name for each in every([follower])} <= set(known):
                later.append(follower.title)
        if later:
            say(f"That job will not start {len(later)} new ones, such as {later[0]}. Run this again when it is done.")

    def _tasks(self, job: Job) -> int:
        return 1 if job.is_distributed else min(self._request.ranks, job.piece_count)

    def _already_queued(self, job: Job) -> str | None:
        own_name = job.name
        for name, (first, *_) in queue.my_jobs().items():
            if name == own_name:
                say(f"Job {first.id} is already queued to {job.title}.")
                return first.id
            if job.owns_folder and name.split(".")[1:2] == own_name.split(".")[1:2]:
                raise UserError(
                    f"Job {first.id} is queued to write {job.out} with other settings. "
                    f"Wait for it, or stop it with `scancel {first.id}`."
                )
        return None

    def _send(self, job: Job, after: str | None, with_gpus: bool) -> str:
        request, folder = self._request, self.folder / job.name
        shape = (request.nodes, job.ranks_among(request.ranks_per_node)) if job.is_distributed else (1, 1)
        options = request.sbatch_options(*shape, uses_gpu=with_gpus) | {"job-name": job.name}
        if after:
            options |= {"dependency": after, "kill-on-invalid-dep": "yes"}
        placement = replace(self._placement.with_code_in(self._code), ranks_per_node=request.ranks_per_node)
        file = folder / f"job-{uuid.uuid4().hex[:8]}.pickle"
        write_bytes(file, pickle.dumps((job, placement)))
        tasks = self._tasks(job)
        arguments = {"file": str(file), "code": str(self._code), "tasks": tasks, "options": options}
        environment = {
            name: value
            for name, value in os.environ.items()
            if name in _CLUSTER_VARIABLES or not name.startswith(_JOB_VARIABLES)
        }
        command = [sys.executable, "-P", "-m", "infra.launch.slurm.sbatch"]
        done = subprocess.run(command, input=json.dumps(arguments), capture_output=True, text=True, env=environment)
        if done.returncode:
            file.unlink()
            if request.has_gpus and not with_gpus:  # Some partitions admit only jobs with GPUs.
                say(f"Slurm refused to {job.title} without a GPU, so it asks for one.")
                return self._send(job, after, with_gpus=True)
            raise UserError(f"Slurm refused to {job.title}: {done.stderr.strip()}\nCheck `slurm` in the site file.")
        ids = json.loads(done.stdout)
        write_json(folder / SUBMITTED, ids)
        write_json(folder / _FOLLOWERS, [each.name for each in every(job.followers)])
        number = ids[0].partition("_")[0]
        say(f"Submitted job {number}{f', an array of {tasks},' * (tasks > 1)} to {job.title}. Logs: {folder}")
        return number

    @cached_property
    def _request(self) -> partitions.Request:
        return partitions.resolve(self._placement)

    @cached_property
    def _code(self) -> Path:
        """Freeze the code as it is now, in a folder that every submission of the same code shares."""
        copy, digest = self.folder / "code" / uuid.uuid4().hex, hashlib.sha256()
        self._placement.copy_code(copy)
        for file in sorted(file for file in copy.rglob("*") if file.is_file() and file.parent.name != "__pycache__"):
            digest.update(os.fsencode(file.relative_to(copy)) + file.read_bytes())
        frozen = copy.with_name(digest.hexdigest()[:16])
        with suppress(OSError):  # it exists already
            copy.rename(frozen)
        remove_tree(copy)
        return frozen
