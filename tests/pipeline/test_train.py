import gc
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from infra.engine.flat import FlatBlock
from pipeline.shards import latents as stored
from pipeline.training.monitor import Monitor
from tests.support import assert_same_state, checkpoint, command_line, losses, metrics
from tests.waiting import wait_for


def test_the_loss_falls_and_every_log_has_the_same_numbers(dit, recipe, latents, trained):
    terminal = dit.ok("train", recipe, data=latents, out="run", log_every=8).err
    rows, each_step = metrics("run"), losses(trained)
    assert [row["step"] for row in rows] == [8, 16, 20]
    assert losses("run") == pytest.approx([sum(w) / len(w) for w in (each_step[:8], each_step[8:16], each_step[16:])])
    assert rows[-1]["loss"] < 0.8 * each_step[0]
    assert rows[0]["learning_rate"] == pytest.approx(3e-3 + (1e-6 - 3e-3) * 7 / 30)
    assert metrics(trained)[0]["learning_rate"] == pytest.approx(1e-3)
    board = EventAccumulator("run/tensorboard").Reload()
    for name in ("loss", "grad_norm", "images_per_second", "utilisation", "seconds_left"):
        assert rows[0][name] > 0
        assert [event.value for event in board.Scalars(name)] == pytest.approx([row[name] for row in rows])
    assert f"loss {rows[0]['loss']:.4f}" in terminal


def test_pruning_keeps_the_newest_whole_and_the_ema_of_snapshots(dit, recipe, latents, trained):
    def kept(run):
        folders = sorted(Path(run, "checkpoints").iterdir())
        return {int(folder.name[-8:]): len(list(folder.glob("*.safetensors"))) for folder in folders}

    assert kept(trained) == {5: 1, 10: 1, 15: 4, 20: 4}
    for steps in (7, 20):  # the end of a run is a snapshot too
        dit.ok(
            "train",
            recipe,
            data=latents,
            out="run",
            steps=steps,
            checkpoint_every=2,
            snapshot_every=9,
            keep_checkpoints=1,
        )
    assert kept("run") == {7: 1, 9: 1, 18: 1, 20: 4}


def test_checkpoints_get_the_usual_permissions(trained):
    assert len({file.stat().st_mode for file in (trained / "checkpoints").rglob("*.*")}) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"ranks_per_node": 3}, "8, does not divide among 3 ranks"),
        ({"micro_batch": 3}, "3, does not divide the 8 examples"),
        ({"size": 64}, "is for 64 px, but"),
        ({"model.classes": 1000}, "1000 classes, but the data has 3"),
        ({"model.patch": 8}, "patch 8 must divide"),
        ({"model.heads": 5}, "multiple of heads"),
        ({"model.name": "XXL/2"}, "one of S/2"),
        ({"steps": 0}, "`steps` is 0"),
        ({"learning_rate": "nan"}, "`learning_rate` is nan"),
        ({"data": "nowhere"}, "nowhere does not exist"),
        ({"data": "gs://bucket/latents"}, "start with s3://"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_written(dit, recipe, latents, flags, message):
    assert message in dit.refuses("train", recipe, **{"data": latents, "out": "run"} | flags)
    assert not Path("run").exists()


def test_a_dry_run_prints_the_resolved_settings_and_writes_nothing(dit, recipe, latents):
    plan = yaml.safe_load(dit.ok("train", recipe, data=latents, out="run", ranks_per_node=2, dry_run=True).out)["train"]
    assert (plan["train"]["micro_batch"], plan["model"]["latent_size"], plan["ranks"]) == (4, 4, 2)
    assert not Path("run").exists()


def test_lasting_non_finite_steps_end_in_an_error_and_reach_no_checkpoint(dit, recipe, latents, trained, monkeypatch):
    shutil.copytree(trained, "run")
    read = stored.read_moments
    monkeypatch.setattr(stored, "read_moments", lambda *given: read(*given) * float("nan"))
    assert "10 steps in a row" in dit.exits(1, "train", recipe, data=latents, out="run", steps=100).err
    assert (metrics("run")[-1]["loss"], metrics("run")[-1]["skipped_steps"]) == (None, 1)
    assert not Path("run/checkpoints/step-00000030").exists()
    for part, before in checkpoint(trained, 20).items():
        assert checkpoint("run", 25)[part].equal(before)


@pytest.mark.slow
def test_a_full_disk_during_a_save_is_explained_and_loses_nothing(dit, recipe, latents, trained):
    """On a real file system, which passes the check at the start and then fills with EMA snapshots."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("this system does not let a user mount a small disk")
    size = 7 * sum(file.stat().st_size for file in (trained / "checkpoints/step-00000020").iterdir()) // 2
    script = (
        f'mkdir disk && mount -t tmpfs -o size={size} tmpfs disk && "$@"; status=$?; cp -r disk/run .; exit $status'
    )
    train = command_line(
        sys.executable, "-m", "pipeline", "train", recipe, data=latents, out="disk/run", checkpoint_every=1
    )
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "sh", *train], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert "No space left on device" in result.stderr
    assert "Traceback" not in result.stderr
    saved = list(Path("run/checkpoints").iterdir())
    assert all((folder / "manifest.json").exists() for folder in saved)
    assert f"Resuming from step {len(saved)}" in dit.ok("train", recipe, data=latents, out="run").err
    assert_same_state("run", trained, 20)
    assert losses("run") == losses(trained)


def test_a_disk_too_small_for_the_kept_checkpoints_and_the_next_is_refused(dit, recipe, latents, trained, monkeypatch):
    one = 4 * 4 * len(checkpoint(trained, 20)["ema"])
    monkeypatch.setattr("pipeline.folders.output.free_bytes", lambda _: 2.5 * one)
    assert "saving checkpoints needs" in dit.refuses("train", recipe, data=latents, out="run")
    dit.ok("train", recipe, data=latents, out="run", steps=10, dry_run=True)
    dit.ok("train", recipe, data=latents, out=trained, steps=100, dry_run=True)


def test_a_missing_compiler_is_refused_before_any_work(dit, recipe, latents, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "--no-compile" in dit.refuses("train", recipe, data=latents, out="run", compile=True)
    assert not Path("run").exists()


def test_training_frees_its_weights_for_the_next_stage(dit, recipe, latents):
    def blocks_alive():
        gc.collect()
        return sum(type(thing) is FlatBlock for thing in gc.get_objects())

    before = blocks_alive()
    dit.ok("train", recipe, data=latents, out="run", steps=1)
    assert blocks_alive() == before


def test_a_trainer_that_has_lost_its_lease_logs_and_saves_nothing_more(dit, recipe, latents, monkeypatch):
    record = Monitor.record

    def taken_over_at_step_7(monitor, step, numbers):
        if step == 7:
            wait_for(Path("run/checkpoints/step-00000005/manifest.json").exists)
            Path("run/.lease-2").touch()
        record(monitor, step, numbers)

    monkeypatch.setattr(Monitor, "record", taken_over_at_step_7)
    assert "taken over" in dit.exits(1, "train", recipe, data=latents, out="run").err
    assert (metrics("run")[-1]["step"], len(list(Path("run/checkpoints").iterdir()))) == (6, 1)
