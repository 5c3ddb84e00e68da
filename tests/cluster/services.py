"""Real services on one machine. Start them only through `tests/cluster/run`: Slurm here has no authentication."""

import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
MailProg=/bin/true
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=20
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
JobRequeue=0
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=16819
NodeName=127.0.0.1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=256 RealMemory=512000 Gres=gpu:32
NodeName=127.0.0.2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=256 RealMemory=512000 Gres=gpu:32
NodeName=127.0.0.3 NodeHostname={host} NodeAddr=127.0.0.1 Port=17003 CPUs=8 RealMemory=512000
PartitionName=gpu Nodes=127.0.0.1,127.0.0.2 Default=YES MaxTime=2-0 State=UP
PartitionName=requeued Nodes=127.0.0.3 PriorityTier=1 PreemptMode=REQUEUE State=UP
PartitionName=evicted Nodes=127.0.0.3 PriorityTier=1 PreemptMode=CANCEL State=UP
PartitionName=warned Nodes=127.0.0.3 PriorityTier=1 PreemptMode=CANCEL GraceTime=60 State=UP
PartitionName=urgent Nodes=127.0.0.3 PriorityTier=2 PreemptMode=OFF State=UP
"""
SLURMDBD_CONF = """
AuthType=auth/none
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort=16819
SlurmUser=root
PidFile={folder}/dbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=13306
StorageUser=root
"""
S3_KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret-1f3a"}


@contextmanager
def running(log, *command, port=None):
    with log.open("ab") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
        try:
            wait_for(lambda: port is None or process.poll() is not None or is_listening(port))
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def output_of(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def slurm(folder):
    """Two nodes with GPUs that exist only as device files, accounting, and a third node for preemption."""
    nodes = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    for name in ("state", "dev", *nodes):
        (folder / name).mkdir(parents=True)
    for gpu in range(32):
        os.mknod(folder / f"dev/gpu{gpu}", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    (folder / "gres.conf").write_text(
        "".join(f"NodeName={node} Name=gpu File={folder}/dev/gpu[0-31]\n" for node in nodes[:2])
    )
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, host=socket.gethostname().split(".")[0]))
    (folder / "slurmdbd.conf").write_text(SLURMDBD_CONF.format(folder=folder))
    (folder / "slurmdbd.conf").chmod(0o600)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    database = ["--no-defaults", "--user=root", f"--datadir={folder}/db"]
    output_of("mariadb-install-db", *database, "--skip-test-db")
    database += [f"--socket={folder}/db.sock", "--bind-address=127.0.0.1", "--port=13306", "--skip-grant-tables"]
    with ExitStack() as stack:
        stack.enter_context(running(folder / "db.log", "mariadbd", *database, port=13306))
        stack.enter_context(running(folder / "dbd.log", "slurmdbd", "-D", port=16819))
        stack.enter_context(running(folder / "ctld.log", "slurmctld", "-D", "-c", port=16817))
        for node in nodes:
            stack.enter_context(running(folder / f"{node}.log", "slurmd", "-D", "-N", node))
        wait_for(lambda: output_of("sinfo", "-h", "-t", "idle", "-o", "%D") == "3", interval=0.2)
        yield


class ObjectStore:
    """SeaweedFS, which can be killed and started again on the same data."""

    def __init__(self, folder, port):
        self.folder, self.port, self._stack = folder, port, ExitStack()
        self.environment = S3_KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        key = {"accessKey": S3_KEYS["AWS_ACCESS_KEY_ID"], "secretKey": S3_KEYS["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "test", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        ports = {"s3": self.port, "master": self.port + 1, "volume": self.port + 2, "filer": self.port + 3}
        command = ["weed", "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=100"]
        command += ["-volume.preStopSeconds=0", "-s3", "-s3.port.iceberg=0", f"-s3.config={self.folder}/keys.json"]
        command += [f"-{name}.port={port}" for name, port in ports.items()]
        self._stack.enter_context(running(self.folder / "weed.log", *command, port=self.port))

    def stop(self):
        self._stack.close()


@contextmanager
def prometheus(folder, config, port):
    """On the shipped configuration, with only its intervals shortened."""
    settings = yaml.safe_load(config.read_text())
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    settings["rule_files"] = [str(config.parent / name) for name in settings["rule_files"]]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"]
    with running(folder / "prometheus.log", "prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}", port=port):
        yield


@contextmanager
def ray_head(folder):
    """As users start it, but in a home of its own. Its jobs read the site file that RAY_HEAD_SITE names."""
    folder.mkdir()
    os.environ |= {"HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_HEAD_SITE": str(folder / "site.yaml")}
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # at Ray's 15, the other test's ranks would starve these
    (folder / "site.yaml").touch()
    make = ["env", f"DIT_SITE={folder}/site.yaml", "make", "-s", "-C", ROOT]
    output_of(*make, "ray-up", "ARGS=--num-cpus=4 --object-store-memory=200000000")
    try:
        yield
    finally:
        output_of(*make, "ray-down")
        assert not is_listening(8265), "the Ray head is still up"


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a network namespace of its own"
    with tempfile.TemporaryDirectory() as scratch, slurm(Path(scratch, "slurm")), ray_head(Path(scratch, "h")):
        status = subprocess.run(sys.argv[1:]).returncode
    sys.exit(status)
