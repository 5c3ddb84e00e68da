import os
import pickle
import py_compile
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from operator import attrgetter
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from infra.errors import Fault, UserError
from infra.launch.local import LocalLauncher, count_ranks
from infra.launch.placement import Placement
from infra.launch.rank import Rank
from infra.launch.slurm.this_job import BadNode
from tests.support import launch
from tests.waiting import wait_for


def pretend_gpus(monkeypatch, count, usable=True):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: usable)


def test_gpus_that_cuda_cannot_start_are_an_error_not_a_slow_run(monkeypatch):
    pretend_gpus(monkeypatch, 8, usable=False)
    with pytest.raises(UserError, match="driver"):
        count_ranks(None)


@pytest.mark.parametrize(("visible", "expected"), [(1, [0, 0]), (8, [0, 1])])
def test_each_rank_picks_a_gpu_that_it_can_see(monkeypatch, visible, expected):
    pretend_gpus(monkeypatch, visible)
    assert [Rank(8 + local, 16, local, 8).device.index for local in (0, 1)] == expected


def test_ranks_default_to_the_gpus_and_never_exceed_them(monkeypatch):
    pretend_gpus(monkeypatch, 4)
    assert (count_ranks(None), count_ranks(2)) == (4, 2)
    with pytest.raises(UserError, match="only 4 GPUs"):
        count_ranks(8)


def add_up(folder, job, rank):
    with rank.process_group():
        (folder / f"{job}-{rank.index}").touch()
        wait_for(lambda: len(list(folder.iterdir())) == 4)  # both jobs are up at once
        total = torch.tensor(job + rank.index)
        dist.all_reduce(total)
        assert total == 2 * job + 1
        listening = [socket for socket in psutil.Process().net_connections() if socket.status == "LISTEN"]
        assert {socket.laddr.ip for socket in listening} <= {"127.0.0.1", "::1"}


def test_two_jobs_on_a_host_do_not_collide_and_listen_only_on_loopback(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda job: launch(partial(add_up, tmp_path, job), 2), (10, 20)))


def fail_on_rank_1(how, rank):
    with rank.process_group():
        if rank.index == 1 and how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank.index == 1:
            raise UserError("the cause")
        dist.barrier()


@pytest.mark.parametrize(
    ("how", "error", "text"), [("raises", UserError, "the cause"), ("killed", Fault, "Rank 1 was")]
)
def test_one_failure_stops_every_rank_and_is_the_one_reported(how, error, text):
    with pytest.raises(error, match=text):
        launch(partial(fail_on_rank_1, how), 2)


@pytest.mark.parametrize(("stall_minutes", "timeout_minutes"), [(1, 30), (30, 60), (240, 480)])
def test_a_collective_waits_longer_than_the_watchdog(stall_minutes, timeout_minutes):
    launcher = LocalLauncher.create(Placement(ranks_per_node=1, stall_seconds=60 * stall_minutes))
    assert launcher.run_distributed(attrgetter("timeout")) == [timedelta(minutes=timeout_minutes)]


def test_the_group_is_bound_to_the_ranks_own_gpu(monkeypatch):
    pretend_gpus(monkeypatch, 12)
    given = {}
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: given.update(options))
    monkeypatch.setattr(dist, "barrier", lambda: None)
    monkeypatch.setattr("atexit.register", lambda _: None)
    with Rank(local_index=2, gpu=4).process_group():  # Ray sorts "10" and "11" before "2"
        assert given["device_id"] == torch.device("cuda", 4)


def test_the_task_that_starts_a_nodes_ranks_does_not_wait_for_pytorch():
    program = "import sys, infra.launch.slurm.step; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_frozen_code_keeps_its_bytecode_but_not_what_is_half_written():
    Path("package/__pycache__").mkdir(parents=True)
    Path("package/module.py").write_text("x = 1")
    bytecode = Path(py_compile.compile("package/module.py"))
    Path(f"{bytecode}.140234").touch()
    Placement(packages=(Path("package"),)).copy_code(Path("frozen"))
    assert list(Path("frozen/package/__pycache__").iterdir()) == ["frozen" / bytecode]
    assert Path("frozen/package/module.py").stat().st_mtime == Path("package/module.py").stat().st_mtime


def test_a_bad_node_keeps_its_name_on_the_node_that_reads_the_failure(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "broken")
    sent = pickle.dumps(BadNode("CUDA error"))
    monkeypatch.setenv("SLURMD_NODENAME", "first")
    assert str(pickle.loads(sent)) == "On broken: CUDA error"
