"""A stop request loses no step."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dit.weights.native import checkpoints
from infra.telemetry.metrics import last_metrics
from pipeline.training import checkpoints as saving
from tests.support import assert_same_state, command_line, losses, metrics, read_json
from tests.waiting import wait_for


@pytest.mark.slow
def test_a_signal_to_one_rank_the_launcher_or_the_whole_group_saves_the_step_reached(dit, recipe, latents):
    flags = {"data": latents, "ranks_per_node": 2, "checkpoint_every": 10**6}

    def a_rank(launcher):
        return [child for child in psutil.Process(launcher).children() if "spawn_main" in str(child.cmdline())][1].pid

    requests = [
        (lambda launcher: os.kill(a_rank(launcher), signal.SIGUSR2), 143),
        (lambda launcher: os.kill(launcher, signal.SIGTERM), 143),
        (lambda launcher: os.killpg(launcher, signal.SIGTERM), 143),
        (lambda launcher: os.killpg(launcher, signal.SIGINT), 130),
    ]
    step = 0
    for request, status in requests:
        command = command_line(sys.executable, "-m", "pipeline", "train", recipe, out="run", steps=10**6, **flags)
        with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_for(lambda step=step: last_metrics(Path("run")).get("step", 0) > step)
                request(process.pid)
                log = process.communicate(timeout=120)[1]
            finally:
                process.kill()
        step = metrics("run")[-1]["step"]
        assert (process.returncode, max(checkpoints(Path("run"))), "Traceback" in log) == (status, step, False), log
    assert len(checkpoints(Path("run"))) == 2  # these are no snapshots, or every requeue would cost disk for good
    assert dit.json("status", "run")[0]["state"] == "stopped"
    dit.ok("train", recipe, out="undisturbed", steps=step, **flags)
    assert_same_state("run", "undisturbed", step)
    assert losses("run") == losses("undisturbed")


@pytest.mark.parametrize("during", [5, 20])
def test_two_signals_during_a_save_leave_it_whole(dit, recipe, latents, trained, monkeypatch, during):
    def save_under_fire(tensors, file, metadata, save=saving.save_file):
        if file.parent.name == f"step-{during:08d}":
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGUSR2)
        save(tensors, file, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(saving, "save_file", save_under_fire)
        dit.exits(143 if during < 20 else 0, "train", recipe, data=latents, out="run")
    assert max(checkpoints(Path("run"))) == metrics("run")[-1]["step"] >= during
    dit.ok("train", recipe, data=latents, out="run")
    assert_same_state("run", trained, 20)
    assert read_json("run/state.json")["restarts"] == (during < 20)
