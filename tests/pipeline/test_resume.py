import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from infra.storage.files import remove_partials
from tests.support import (
    assert_same_state,
    checkpoint,
    command_line,
    flip_byte,
    losses,
    metrics,
    read_json,
    relative_error,
    started,
)
from tests.waiting import wait_for


def test_20_steps_equal_7_and_13_more_bit_for_bit(dit, recipe, latents, trained):
    """With dropout on, and an epoch boundary every four steps."""
    dit.ok("train", recipe, data=latents, out="run", steps=7)
    assert "Resuming from step 7" in dit.ok("train", recipe, data=latents, out="run").err
    assert_same_state("run", trained, 20)
    assert losses("run") == losses(trained)
    assert "already at step 20" in dit.ok("train", recipe, data=latents, out="run").err
    assert "already at step 20" in dit.ok("train", recipe, data=latents, out="run", steps=7).err


@pytest.mark.parametrize("zero", [1, 3])
def test_the_other_stages_resume_bit_for_bit_with_accumulation(dit, recipe, latents, zero):
    flags = {"data": latents, "zero": zero, "micro_batch": 4, "precision": "bf16"}
    for out, steps in (("whole", 6), ("parts", 3), ("parts", 6)):
        dit.ok("train", recipe, out=out, steps=steps, **flags)
    assert_same_state("parts", "whole", 6)


@pytest.mark.slow
def test_a_run_killed_at_any_moment_resumes_bit_for_bit(dit, recipe, latents):
    """With a checkpoint at every step, most kills land inside a save or a prune."""
    flags = {"data": latents, "steps": 60, "checkpoint_every": 1, "snapshot_every": 7}
    moments = random.Random(0)
    for step in (1, 8, 16, 24, 32):
        with started("train", recipe, out="run", **flags) as process:
            wait_for(Path(f"run/checkpoints/step-{step:08d}").exists)
            time.sleep(moments.uniform(0, 0.02))
        assert process.exitcode == -signal.SIGKILL
    dit.ok("train", recipe, out="run", **flags)
    dit.ok("train", recipe, out="undisturbed", **flags)
    assert_same_state("run", "undisturbed", 60)
    assert losses("run") == losses("undisturbed")

    def files(run):
        return sorted(file.relative_to(run) for file in Path(run).rglob("*") if "tfevents" not in file.name)

    assert files("run") == files("undisturbed")


def test_the_temporary_file_of_a_killed_safetensors_goes_and_a_users_stays():
    for name in ("run/a/.partial-1.safetensors", "run/a/.tmpyndhKs", "run/b/.tmpyndhKs"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    remove_partials(Path("run"), spare=lambda name: False)
    assert list(Path("run").glob("*/*")) == [Path("run/b/.tmpyndhKs")]


DIES_WHILE_SAVING_STEP_10 = """
import os, time
from pipeline.cli.main import main
from pipeline.training import checkpoints

def save_and_die(tensors, file, metadata, save=checkpoints.save_file):
    save(tensors, file, metadata)
    if file.parent.name == "step-00000010" and not metadata:
        while not (file.parent / "raw.safetensors").exists():  # another thread is writing it
            time.sleep(0.01)
        os.kill(os.getpid(), 9)

checkpoints.save_file = save_and_die
main()
"""


@pytest.mark.slow
def test_a_kill_during_a_save_falls_back_to_the_checkpoint_before(dit, recipe, latents, trained):
    command = command_line(sys.executable, "-c", DIES_WHILE_SAVING_STEP_10, "train", recipe, data=latents, out="run")
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert Path("run/checkpoints/step-00000010/raw.safetensors").exists()
    assert "Resuming from step 5" in dit.ok("train", recipe, data=latents, out="run").err
    assert_same_state("run", trained, 20)
    assert [row["step"] for row in metrics("run")] == list(range(1, 21))
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("loss")] == list(range(1, 21))


@pytest.mark.slow
def test_a_run_saved_on_2_ranks_continues_on_1_and_4_and_under_other_stages(dit, recipe, latents):
    flags = {"data": latents, "precision": "fp32", "model.dropout": 0}
    dit.ok("train", recipe, out="undisturbed", steps=12, **flags)
    dit.ok("train", recipe, out="saved", steps=6, ranks_per_node=2, zero=2, **flags)
    for ranks, zero in ((1, 2), (1, 3), (2, 3), (4, 1)):
        out = shutil.copytree("saved", f"{ranks}-{zero}")
        dit.ok("train", recipe, out=out, steps=12, ranks_per_node=ranks, zero=zero, **flags)
        assert losses(out) == pytest.approx(losses("undisturbed"), rel=1e-5)
        for part, expected in checkpoint("undisturbed", 12).items():
            assert relative_error(checkpoint(out, 12)[part], expected) < 1e-4, (ranks, zero, part)


def test_a_changed_model_recipe_or_dataset_is_refused(dit, recipe, latents, trained, source, tiny_vae):
    resume = {"data": latents, "out": trained, "steps": 30}
    assert "model.depth is 2 there and 3 here" in dit.refuses("train", recipe, **resume, **{"model.depth": 3})
    assert "train.global_batch is 8 there and 16 here" in dit.refuses("train", recipe, **resume, global_batch=16)
    shutil.copytree(source, "source")
    Path("source/class0/c0_00.png").rename("source/class1/c0_00.png")
    dit.ok("encode", "source", "other", size=32, vae=tiny_vae, shard_size=12)
    assert "the shards hold other data" in dit.refuses("train", recipe, **resume | {"data": "other"})
    assert read_json(trained / "manifest.json")["settings"]["train"]["steps"] == 20


def test_a_damaged_checkpoint_is_named_and_its_remedy_works(dit, recipe, latents, trained):
    shutil.copytree(trained, "run")
    flip_byte("run/checkpoints/step-00000020/exp_avg.safetensors", -1)
    assert "exp_avg.safetensors does not match" in dit.refuses("train", recipe, data=latents, out="run", steps=25)
    shutil.rmtree("run/checkpoints/step-00000020")
    dit.ok("train", recipe, data=latents, out="run")
    assert_same_state("run", trained, 20)


@pytest.mark.slow
def test_a_live_run_refuses_a_second_trainer_and_a_dead_one_leaves_no_rank_or_lock(dit, recipe, latents):
    flags = {"data": latents, "out": "run", "checkpoint_every": 20}
    with started("train", recipe, steps=10**6, ranks_per_node=2, **flags) as first:
        wait_for(Path("run/checkpoints/step-00000020/manifest.json").exists)
        assert f"in use by process {first.pid}" in dit.refuses("train", recipe, steps=10**6, **flags)
        children = psutil.Process(first.pid).children()
        assert len(children) >= 2

    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(is_gone, children)), seconds=20)
    steps = 21 + int(max(Path("run/checkpoints").iterdir()).name[-8:])
    dit.ok("train", recipe, steps=steps, **flags)
    assert [row["step"] for row in metrics("run")] == list(range(1, steps + 1))
