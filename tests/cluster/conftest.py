import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import boto3
import pytest
import yaml

from infra.storage.s3 import S3Path
from tests.cluster.services import ROOT, ObjectStore
from tests.support import Dit, command_line

SLOWED = """
def _record(self, step, numbers, record=Monitor.record):
    import os
    time.sleep(os.path.exists({flag!r}) * (0.5 if step < 150 else 3))  # On a busy machine it must not finish early.
    record(self, step, numbers)

Monitor.record = _record
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    def write(**settings):
        (tmp_path / "site.yaml").write_text(yaml.safe_dump(settings))
        monkeypatch.setenv("DIT_SITE", str(tmp_path / "site.yaml"))

    return write


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A copy of the project that commands import. Its training crawls for as long as the file `slow` exists."""
    folder = tmp_path / "checkout"
    for package in ("dit", "infra", "pipeline"):
        # Another worker's Python may be writing bytecode, under a temporary name.
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("*.pyc.*"))
    with (folder / "pipeline/training/monitor.py").open("a") as monitor:
        monitor.write(SLOWED.format(flag=str(tmp_path / "slow")))
    (tmp_path / "slow").touch()
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder


@pytest.fixture
def command():
    """Starts `dit` in a process of its own, with its messages in `process.log`."""
    processes = []

    def start(*arguments, **flags):
        log = Path(f"command-{len(processes)}.log").absolute()
        with log.open("w") as output:
            words = [sys.executable, "-m", "pipeline", *command_line(*arguments, **flags)]
            processes.append(subprocess.Popen(words, stderr=output, stdout=subprocess.PIPE, text=True))
        processes[-1].log = log
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
        print(process.log.read_text())


@pytest.fixture(autouse=True)
def _own_jobs(tmp_path):
    yield
    queue = subprocess.run(["squeue", "-h", "-o", "%F %Z"], capture_output=True, text=True, check=True).stdout
    for job, _, folder in (line.partition(" ") for line in queue.splitlines()):
        if Path(folder).is_relative_to(tmp_path):
            subprocess.run(["scancel", job])
    for log in tmp_path.rglob("*.out"):
        print(f"--- {log}\n{log.read_text()}")


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory, recipe, latents):
    """An undisturbed run of 300 steps."""
    folder = tmp_path_factory.mktemp("two-ranks")
    Dit().ok("train", recipe, data=latents, out=folder, steps=300, checkpoint_every=300, ranks_per_node=2)
    return folder


@pytest.fixture
def store(tmp_path_factory):
    """Each test has its own, as a SeaweedFS that has been up for minutes keeps half a core busy."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    store = ObjectStore(tmp_path_factory.mktemp("s3"), 8400 + 10 * worker)
    store.start()
    os.environ |= store.environment
    yield store
    store.stop()


@pytest.fixture
def bucket(store):
    name = uuid.uuid4().hex
    boto3.client("s3").create_bucket(Bucket=name)
    return S3Path(name)
