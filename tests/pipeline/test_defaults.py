"""Defaults and labels mean what they say, and a setting that would do nothing is refused."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import FIXTURES, checkpoint, encoded, picture, read_json, read_shards, relative_error, write_sweep


def test_the_ema_of_a_short_run_is_a_weighted_mean_of_its_steps_alone(dit, recipe, latents):
    dit.ok("train", recipe, data=latents, out="run", steps=4, ema_decay=0.9999, checkpoint_every=1, keep_checkpoints=4)
    weights = torch.stack([checkpoint("run", step)["raw"] for step in range(1, 5)]).double()
    shares = 0.9999 ** torch.arange(3, -1, -1, dtype=torch.float64)
    moved = checkpoint("run", 4)["ema"] - weights[0]
    assert relative_error(moved, shares @ weights / shares.sum() - weights[0]) < 1e-4


def test_a_run_of_format_1_keeps_its_uncorrected_ema(dit):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    for step in (3, 4):
        dit.ok("train", "recipe.yaml", data="latents", out="run", steps=step)
        before, after = checkpoint("run", step - 1), checkpoint("run", step)
        assert torch.allclose(after["ema"], (before["ema"] + after["raw"]) / 2, atol=1e-7)


def test_the_csv_has_the_training_seed_and_every_swept_setting(dit, recipe, latents, tiny_dinov2):
    trials = {"train.seed": [3, 4], "train.learning_rate": [0.01], "train.steps": [1]}
    sweep = write_sweep(recipe, latents, trials=trials, evaluations={"sample.seed": [7]})
    dit.ok("sweep", sweep, out="out", **{"fid.weights": tiny_dinov2})
    rows = csv.DictReader(Path("out/report.csv").read_text("utf-8-sig").splitlines())
    columns = ("seed", "train.seed", "sample_seed", "train.learning_rate")
    assert [[row[name] for name in columns] for row in rows] == [["3", "3", "7", "0.01"], ["4", "4", "7", "0.01"]]


@pytest.mark.parametrize(
    ("recipe_name", "flags", "cause"),
    [
        ("quickstart", "--train.validate-every 5", "`train.validate_every` is for text"),
        ("quickstart", "--genppl.scorer gpt2", "`genppl.scorer` is for text"),
        ("quickstart", "--train.routing-until 5", "needs a `routing_share`"),
        ("fast-b2-256", "--sample.protocol dit-unguided --train.routing-share 0 --genppl.length 9", "is for text"),
        ("recipe.yaml", "--sample.guidance-interval 0.3 1", "needs a `guidance` other than 1"),
        ("dit-xl2-256", "--train.final-learning-rate 1e-5", "needs `decay_steps`"),
        ("quickstart-text", "--train.label-dropout 0.2", "`train.label_dropout` is for images"),
        ("quickstart-text", "--encode.size 64", "`encode.size` is for images"),
        ("quickstart-text", "--reference here", "`reference` is for images"),
        ("quickstart-text", "--sample.labels balanced", "`labels` is for models of images"),
        ("quickstart-text", "--langdit.endpoint-decay 0.3", "is for the objective `plaid`"),
        ("plaid-langdit-owt", "--langdit.radius-scale 1", "is for the objective `langflow`"),
        ("quickstart-text", "--langdit.preset R1 --langdit.calibration-width 8", "needs `calibrate_shortcut`"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(dit, recipe_name, flags, cause):
    Path("recipe.yaml").write_text("model: {name: S/2}")
    assert cause in dit.refuses("run", recipe_name, *flags.split(), dry_run=True)


def test_training_takes_no_flags_of_scoring_unless_it_scores(dit, recipe):
    assert "need --score-every" in dit.refuses("train", recipe, "--sample.count=4")


def test_but_not_one_of_the_site_file_or_one_that_a_later_layer_made_idle(dit, monkeypatch, recipe, latents):
    Path("site.yaml").write_text("train: {validate_every: 5}\ngenppl: {scorer: gpt2}")
    monkeypatch.setenv("DIT_SITE", "site.yaml")
    dit.ok("run", "quickstart", "--sample.guidance=1", dry_run=True)
    some = write_sweep(
        recipe, latents, sample={"guided_channels": 4}, evaluations=[{"sample.guidance": 2}, {"name": "x"}]
    )
    dit.ok("sweep", some, dry_run=True)
    assert "would do nothing" in dit.refuses(
        "sweep", write_sweep(recipe, latents, trials={"train.routing_until": [1, 2]})
    )


def test_a_run_that_began_with_an_idle_setting_resumes_without_it(dit, recipe, latents, monkeypatch):
    with monkeypatch.context() as site:
        Path("site.yaml").write_text("train: {routing_blocks: [0, 1]}")
        site.setenv("DIT_SITE", "site.yaml")
        dit.ok("train", recipe, data=latents, out="run", steps=1)
    dit.ok("train", recipe, data=latents, out="run", steps=2)


def test_a_class_that_was_never_trained_is_refused(dit, recipe, tiny_vae):
    for wnid in ("n01443537", "n01484850"):
        Path("images", wnid).mkdir(parents=True)
        Path("images", wnid, "a.png").write_bytes(encoded(picture(0), "PNG"))
    early = {"source": "images", "model.classes": 1000, "sample.classes": 7, "dry_run": True}
    assert "--classes has 7, but this model is trained on no image" in dit.refuses("run", recipe, **early)
    dit.ok("encode", "images", "latents", size=32, vae=tiny_vae)
    dit.ok("train", recipe, data="latents", out="run", steps=1, **{"model.classes": 1000})
    assert "--classes has 7, but" in dit.refuses("sample", "run", "out", "--classes", 1, 7)
    dit.ok("sample", "run", "out", classes=2, count=1, steps=2)


def test_guidance_0_does_not_depend_on_the_class(dit, trained):
    for label in (0, 1):
        dit.ok("sample", trained, f"out{label}", guidance=0, classes=label, count=2, steps=5)
    first, second = (np.stack([each["png"] for each in read_shards(f"out{label}")]) for label in (0, 1))
    assert (np.array_equal(first, second), read_json("out0/manifest.json")["settings"]["guided_channels"]) == (True, 4)


def test_a_model_that_never_saw_a_label_is_sampled_with_the_null_class(dit, recipe, latents):
    dit.ok("train", recipe, data=latents, out="run", steps=1, label_dropout=1)
    dit.ok("sample", "run", "out", count=2, steps=2)
    assert [each["cls"] for each in read_shards("out")] == [3, 3]
