"""The Ray launcher. The command is the driver and supervises its jobs. Only their ranks run on the cluster."""

import json
import os
from pathlib import Path

ADDRESS_FILE = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster")
"""`ray start` writes the head's address to this file, which stays when the head is gone."""
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def is_ray_job() -> bool:
    """Return whether `ray job submit` started this process."""
    return JOB_CONFIG in os.environ


def has_working_dir() -> bool:
    """Return whether the current folder is Ray's temporary copy of `--working-dir`."""
    return bool(json.loads(os.environ.get(JOB_CONFIG, "{}")).get("runtime_env", {}).get("working_dir"))
