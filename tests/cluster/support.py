import json
import re
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from infra.telemetry.metrics import last_metrics
from tests.cluster.services import output_of
from tests.support import assert_same_state, losses, metrics
from tests.waiting import wait_for

SMALL_EVALUATION = {"sample.count": 4, "sample.steps": 2, "sample.shard_size": 2, "fid.features": "dinov2-small"}


def eventually(condition, seconds=600):
    return wait_for(condition, seconds, interval=0.25)


def described(job):
    return dict(re.findall(r"(\w+)=(\S*)", output_of("scontrol", "-o", "show", "job", job).splitlines()[0]))


def final_state(job):
    eventually(lambda: str(job) not in output_of("squeue", "-h", "-o", "%F").split())
    return described(job)["JobState"]


def submitted(log):
    return re.findall(r"Submitted job (\d+)", log)


def rank_processes(run):
    """Found as Prometheus finds them: by the ports that they announce."""
    ports = {}
    for file in Path("cache/dit-suite/targets").glob("train-*.json"):
        with suppress(OSError):
            address = json.loads(file.read_text())[0]["targets"][0]
            page = urllib.request.urlopen(f"http://{address}", timeout=5).read().decode()
            if f'folder="{Path(run).resolve()}"' in page and "dit_forward_seconds" in page:
                ports[int(address.split(":")[1])] = int(file.stem.split("-")[-1])
    connections = psutil.net_connections("tcp") if ports else []  # this reads every process's open files
    listening = [c for c in connections if c.status == "LISTEN" and c.laddr.port in ports and c.pid]
    return {ports[connection.laddr.port]: psutil.Process(connection.pid) for connection in listening}


def training(run, ranks, restarts=0):
    """Wait until that attempt has made steps, and give its ranks."""

    def started():
        state = Path(run, "state.json")
        return state.exists() and json.loads(state.read_text())["restarts"] == restarts

    eventually(started)
    return eventually(lambda: (found := rank_processes(run)) and len(found) == ranks and found)


def logged_step(run):
    return last_metrics(Path(run)).get("step", 0)


def assert_undisturbed(run, reference):
    steps = metrics(reference)[-1]["step"]
    assert_same_state(run, reference, steps)
    assert [row["step"] for row in metrics(run)] == list(range(1, steps + 1))
    assert losses(run) == losses(reference)
