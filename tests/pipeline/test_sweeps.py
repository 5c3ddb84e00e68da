import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dit.models.config import PAPER_MODELS
from pipeline.settings.site import Site
from pipeline.sweeps.sweep import Sweep
from tests.support import assert_same_state, read_json, write_sweep

SHIPPED = Path(__file__).parents[2] / "sweeps"


def read(file):
    return Sweep.read(Path(file), Site(), {}, None, None)


@pytest.mark.slow
def test_trials_equal_single_runs_a_failure_stops_no_other_and_a_repeat_does_only_what_is_missing(
    dit, recipe, latents, trained
):
    trials = [{"name": "plain", "train.score_every": 15}, {"name": "odd", "train": {"micro_batch": 3}}]
    sweep = write_sweep(recipe, latents, trials=trials, fid={"features": "dinov2-small", "reference_count": 4})
    assert "train odd: The micro-batch, 3" in dit.refuses("sweep", sweep).splitlines()[-1]
    assert_same_state("runs/sweep/plain/run", trained, 20)
    scores = sorted(Path("runs/sweep").glob("plain/samples/*/scores/*.json"))
    assert [read_json(score)["samples"]["settings"]["weights"]["step"] for score in scores] == [15, 20]
    dit.ok("sample", trained, "by-hand", count=4, steps=2, shard_size=2, step=15)
    assert read_json("by-hand/manifest.json")["files"] == read_json(scores[0].parents[1] / "manifest.json")["files"]
    assert "fd_dinov2_small" in Path("runs/sweep/report.csv").read_text()

    scores[0].unlink()
    assert dit.json("status")[0]["unscored"] == 1
    sweep = write_sweep(recipe, latents, trials=trials[:1], fid={"features": "dinov2-small", "reference_count": 4})
    written = {file: file.stat().st_mtime_ns for file in Path("runs/sweep/plain").rglob("*.*") if file.is_file()}
    dit.ok("sweep", sweep)
    assert scores[0].exists()
    assert written == {file: file.stat().st_mtime_ns for file in written}
    assert dit.ok("sweep", sweep, dry_run=True).out.count("  done\n") == 3
    for dry in ({}, {"dry_run": True}):
        assert "count is 4 there and 6 here" in dit.refuses("sweep", sweep, **{"sample.count": 6}, **dry)
        assert "seed is 0 there and 1 here" in dit.refuses("sweep", sweep, **{"train.seed": 1}, **dry)

    shutil.rmtree("runs/sweep/plain/run")
    assert "is of an earlier run" in dit.refuses("sweep", sweep)
    dit.ok("train", recipe, data=latents, out="runs/sweep/plain/run", seed=1)
    dit.ok("report", "runs/sweep")
    assert (dit.json("status")[0]["score"], "fd_" in Path("runs/sweep/report.csv").read_text()) == (None, False)


def test_existing_runs_are_evaluated_without_training_and_scorings_share_samples(dit, recipe, latents, trained):
    shutil.copytree(trained, "runs/earlier/run")
    grid = {"sample.steps": [3], "sample.step": 10, "fid.reference_count": [4, 5]}
    assert "train" not in dit.ok("sweep", write_sweep(recipe, latents, runs="earlier", evaluations=grid)).err
    (samples,) = Path("runs/sweep/earlier/samples").iterdir()
    assert samples.name == "step-00000010-steps=3"
    assert sorted(read_json(score)["reference"]["count"] for score in samples.glob("scores/*")) == [4, 5]
    assert dit.json("status", "runs/sweep")[0]["score"]["step"] == 10


def test_a_single_run_scores_itself_against_what_it_was_trained_on(dit, recipe, latents, source, trained):
    evaluation = {"sample.count": 2, "sample.steps": 2, "fid.features": "dinov2-small", "fid.reference_count": 2}
    dit.ok("train", recipe, data=latents, out="mine", score_every=20, **evaluation)
    assert read_json(*Path("mine/samples").glob("*/scores/*"))["reference"]["location"] == str(source)
    assert_same_state("mine", trained, 20)


def test_the_shipped_sweeps_are_the_papers_experiments(trained):
    scaling, blocks = read(SHIPPED / "scaling.yaml"), read(SHIPPED / "blocks.yaml")
    assert {member.trial.name for member in scaling.members} == set(PAPER_MODELS)
    assert [member.trial.name for member in scaling.largest_first()][:4] == ["XL/2", "L/2", "XL/4", "B/2"]
    assert [round(member.cost.parameters / 1e6) for member in blocks.members] == [449, 598, 600, 675]
    for member in scaling.members + blocks.members:
        last = member.trial.evaluations[-1]
        assert (last.step, last.settings.count, last.settings.steps) == (400_000, 50_000, 250)
        assert (last.settings.guidance, last.settings.decoder) == (1, "mse")

    for name in ("scaling/S-8", "dit-xl2-256"):
        shutil.copytree(trained, f"runs/{name}/run")
    (steps,), (guidance,) = read(SHIPPED / "sampling_steps.yaml").members, read(SHIPPED / "guidance.yaml").members
    assert not (steps.trial.trains or guidance.trial.trains)
    assert [each.settings.steps for each in steps.trial.evaluations] == [16, 32, 64, 128, 256, 1000]
    assert [each.settings.guidance for each in guidance.trial.evaluations] == [1, 1.25, 1.5, 1.375, 1.5]
    assert len(read(SHIPPED / "smoke.yaml").members) == 4
    for file in SHIPPED.iterdir():
        assert os.access(file, os.X_OK)
        assert file.read_text().startswith("#!/usr/bin/env -S dit sweep\n")


def test_a_live_run_is_evaluated_at_a_checkpoint_that_will_last(dit, recipe, latents):
    dit.ok("train", recipe, data=latents, out="runs/live", steps=16, snapshot_every=10, keep_checkpoints=3)
    shutil.rmtree("runs/live/checkpoints/step-00000016")
    assert [each.step for each in read(write_sweep(recipe, latents, runs="live")).members[0].trial.evaluations] == [10]


def test_a_flag_may_not_flatten_what_names_the_trials(dit, recipe, latents):
    sweep = write_sweep(recipe, latents, trials={"train.seed": [1, 2]})
    assert "`train.seed` varies here" in dit.refuses("sweep", sweep, **{"train.seed": 3})


def test_a_dry_run_estimates_without_the_engine_and_writes_nothing():
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "sweep", SHIPPED / "scaling.yaml", "--dry-run"]
    done = subprocess.run([*command, "--tflops", "100"], capture_output=True, text=True, check=True)
    gflops, in_all, hours = map(float, re.search(r"train XL/2 (.*)", done.stdout)[1].split()[:3])
    assert (gflops, in_all) == pytest.approx((118.64, 118.64 * 256 * 400_000 * 3), rel=2e-3)
    assert hours == pytest.approx(2e9 * in_all / 100e12 / 3600, rel=2e-3)
    assert (done.stdout.count("sample and score"), " deepspeed\n" in done.stderr) == (12 * 8, False)
    assert list(Path().iterdir()) == [Path("cache")]  # which keeps the networks' counts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"trails": {}}, "Did you mean `trials`"),
        ({"trials": {"train.lr": [1]}}, "Did you mean `train.learning_rate`"),
        ({"trials": {"sample.steps": [2, 3]}}, "`sample.steps` cannot vary here"),
        ({"evaluations": {"train.seed": [2, 3]}}, "`train.seed` cannot vary here"),
        ({"trials": {"train.seed": []}}, "has 0 points"),
        ({"trials": {"train.seed": [1, 1]}}, "no folder of its own"),
        ({"trials": [{"name": "a/b"}, {"name": "a b"}]}, "no folder of its own"),
        ({"trials": [{"name": "\xe9"}, {"name": "e\u0301"}]}, "no folder of its own"),
        ({"trials": [{"name": ".."}]}, "no folder of its own"),
        ({"trials": ["S/2"]}, "it should be a grid"),
        ({"trials": {f"train.x{i}": list(range(10)) for i in range(12)}}, "1,000,000,000,000 points"),
        ({"trials": {"model.heads": [5]}}, "trial heads=5"),
        ({"evaluations": {"sample.step": [7]}}, "keeps no checkpoint of that step"),
        ({"runs": ["scaling"]}, "Train that first"),
    ],
)
def test_a_mistake_in_a_sweep_is_named_before_any_work(dit, recipe, latents, content, message):
    assert message in dit.refuses("sweep", write_sweep(recipe, latents, **content))
    assert not Path("runs").exists()
