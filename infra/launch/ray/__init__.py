"""Ray. The command itself supervises its jobs, as the driver; only their ranks run on the cluster."""

import json
import os
from pathlib import Path

ADDRESS_FILE = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray", "ray_current_cluster")
"""Where `ray start` notes its head. It stays when the head is gone."""
JOB_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def is_ray_job() -> bool:
    """Whether `ray job submit` started this process."""
    return JOB_CONFIG in os.environ


def has_working_dir() -> bool:
    """If so, the current folder is Ray's temporary copy of the user's."""
    return bool(json.loads(os.environ.get(JOB_CONFIG, "{}")).get("runtime_env", {}).get("working_dir"))
