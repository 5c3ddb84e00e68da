"""Runs a command from a batch script. Its first start freezes the code and settings, and every start runs that copy."""

import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from infra.launch import stop
from infra.launch.jobs import Job
from infra.launch.placement import Placement
from infra.launch.slurm import this_job
from infra.storage.files import remove_tree, short_hash, write_bytes


def resume_if_requeued(arguments: Sequence[str]) -> None:
    if this_job.is_batch_step() and this_job.restarts() and (file := _file(arguments)).exists():
        _exec_frozen_code(file)


def freeze_and_run(job: Job, placement: Placement, arguments: Sequence[str], then: Any = None) -> NoReturn:
    """`then`, if given, is called with the job's result."""
    file = _file(arguments)
    if not (this_job.restarts() and file.parent.exists()):
        remove_tree(file.parent)  # an earlier job may have had this number
        placement.copy_code(file.parent)
    write_bytes(file.with_suffix(".then"), pickle.dumps(then))
    write_bytes(file, pickle.dumps((job, replace(placement.with_code_in(file.parent), nodes=this_job.nodes()))))
    _exec_frozen_code(file)


def _file(arguments: Sequence[str]) -> Path:
    """The scripts in jobs/ put this folder on PYTHONPATH, so that a requeue imports nothing from the checkout."""
    command = short_hash(repr(list(arguments)))
    return Path(f"slurm-{os.environ['SLURM_JOB_ID']}.frozen", f"job-{command}.pickle").absolute()


def _exec_frozen_code(file: Path) -> NoReturn:
    stop.hold_back()
    search_path = os.pathsep.join(filter(None, [str(file.parent), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-P", "-m", __name__, str(file)]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": search_path})


if __name__ == "__main__":
    from infra.launch.slurm.batch import supervise

    job_file = Path(sys.argv[1])
    result = supervise(job_file)
    if show := pickle.loads(job_file.with_suffix(".then").read_bytes()):
        show(result)
    remove_tree(job_file.parent)
