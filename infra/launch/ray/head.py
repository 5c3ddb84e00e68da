"""`make ray-up` and `make ray-down` start and stop a Ray head in the current folder, on loopback by default.

`ray stop` is not used, because it ends every Ray process on the machine and does not let jobs save.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from infra.launch.ray import ADDRESS_FILE, JOB_CONFIG
from infra.storage.files import read_json, write_json
from infra.telemetry.terminal import say

STOP_WAIT_SECONDS = 600
_STARTED = "Ray runtime started"
_STATE = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "dit-suite"
_RECORD = _STATE / f"ray-head-{os.uname().nodename}.json"
# Unless this file exists, Ray's dashboard asks three clouds' metadata addresses where it is, even with usage stats off.
_BOOTSTRAP, _EMPTY_BOOTSTRAP = Path("~/ray_bootstrap_config.yaml").expanduser(), "{}  # from `make ray-up`\n"


def up(arguments: list[str]) -> None:
    if head := _running_head():
        say(f"A Ray head is already running, as process {head.pid}. `make ray-down` stops it.")
        return
    tools = Path(sys.executable).parent
    environment = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_WAIT_SECONDS), "RAY_USAGE_STATS_ENABLED": "0"}
    environment |= os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    if not any(argument.startswith("--node-ip-address") for argument in arguments):
        arguments = ["--node-ip-address=127.0.0.1", *arguments]
        # Without the first variable, Ray swaps 127.0.0.1 for the outward address.
        environment |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
    with suppress(FileExistsError), _BOOTSTRAP.open("x") as stream:
        stream.write(_EMPTY_BOOTSTRAP)
    subprocess.run([tools / "ray", "get-auth-token", "--generate"], check=True, capture_output=True)
    _STATE.mkdir(parents=True, exist_ok=True)
    log = _RECORD.with_suffix(".log")
    command = [str(tools / "ray"), "start", "--head", "--block", "--dashboard-host=127.0.0.1", *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment | {"PYTHONUNBUFFERED": "1"},
            start_new_session=True,
        )
    write_json(_RECORD, {"pid": process.pid, "started": psutil.Process(process.pid).create_time()})
    while _STARTED not in log.read_text():
        if process.poll() is not None:
            sys.exit(f"Ray did not start:\n{log.read_text()}")
        time.sleep(0.2)
    say(f"The Ray head is up; its log is {log}.\nNext: source .venv/bin/activate; ray job submit sweeps/smoke.yaml")


def down() -> None:
    if head := _running_head():
        _stop_jobs(head)
        family = [head, *head.children(recursive=True)]
        head.terminate()
        for survivor in psutil.wait_procs(family, timeout=15)[1]:
            with suppress(psutil.NoSuchProcess):
                survivor.kill()
        psutil.wait_procs(family, timeout=5)
        ADDRESS_FILE.unlink(missing_ok=True)
    say("The Ray head is down." if head else "No head that `make ray-up` started is running.")
    _RECORD.unlink(missing_ok=True)
    if _BOOTSTRAP.exists() and _BOOTSTRAP.read_text() == _EMPTY_BOOTSTRAP:
        _BOOTSTRAP.unlink()


def _stop_jobs(head: psutil.Process) -> None:
    """Signal the jobs as `ray job stop` does, so that they save. Their processes have JOB_CONFIG set."""
    drivers = []
    for process in head.children(recursive=True):
        with suppress(psutil.Error):
            if json.loads(process.environ().get(JOB_CONFIG, "{}")):
                process.terminate()
                drivers.append(process)
    if drivers:
        say("Waiting for the running jobs to save.")
        psutil.wait_procs(drivers, timeout=STOP_WAIT_SECONDS)


def _running_head() -> psutil.Process | None:
    if record := read_json(_RECORD, None):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(record["pid"])
            if abs(process.create_time() - record["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE:
                return process
    return None


if __name__ == "__main__":
    up(sys.argv[2:]) if sys.argv[1] == "up" else down()
