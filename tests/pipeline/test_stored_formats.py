"""Folders written in each released format still open whole. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import dit as package
from tests.support import FIXTURES, checkpoint, joined, losses, read_json, read_shards, write_class_folders


@pytest.fixture(autouse=True)
def _stored():
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)


def test_a_format_1_run_loads_and_continues_on_its_shards_as_it_did_then(dit):
    assert torch.equal(joined(package.load("run").state_dict()), checkpoint("run", 2)["ema"])
    dit.ok("train", "recipe.yaml", data="latents", out="run", steps=4)
    recorded = [json.loads(line)["loss"] for line in Path("continued.jsonl").read_text().splitlines()]
    assert losses("run") == pytest.approx(recorded, rel=1e-4)


def test_format_1_samples_are_complete_and_score_as_they_did_then(dit, tmp_path):
    samples = Path("samples/step-00000002")
    assert "already complete" in dit.ok("sample", "run", samples, count=2, steps=2, precision="fp32").err
    (stored,) = map(read_json, (samples / "scores").iterdir())
    score = dit.json("fid", samples, write_class_folders(tmp_path / "images", 2, 2), features="dinov2-small")
    assert score["fd_dinov2_small"] == pytest.approx(stored["fd_dinov2_small"], rel=1e-3)


def test_format_1_text_continues_samples_and_scores_as_it_did_then(dit):
    shutil.copytree(FIXTURES / "format-1-text", ".", dirs_exist_ok=True)
    (status,) = dit.json("status", "sweep")
    assert (status["state"], status["step"], status["score"]["metric"]) == ("done", 4, "GenPPL")
    dit.ok("report", "sweep")
    (samples,) = Path("sweep/plaid/samples").iterdir()
    stored = read_json(*samples.glob("scores/*"))
    shutil.rmtree(samples / "scores")
    assert dit.json("genppl", samples, scorer="distilgpt2")["genppl"] == pytest.approx(stored["genppl"], rel=1e-4)
    dit.ok("sample", "sweep/plaid/run", "again", count=2, steps=2, precision="fp32")
    assert [each["txt"] for each in read_shards("again")] == [each["txt"] for each in read_shards(samples)]
    dit.ok("train", "text.yaml", data="tokens", out="sweep/plaid/run", steps=8)
    assert losses("sweep/plaid/run") == pytest.approx(read_json("continued.json"), rel=1e-4)


@pytest.mark.slow
def test_a_whole_project_of_format_1_is_done_and_its_run_goes_on_with_its_shards_remade(dit):
    shutil.copytree(FIXTURES / "format-1-project/image-run", "out")
    shutil.copytree(FIXTURES / "format-2/images", "images")
    stored = read_json(*Path("out").glob("samples/*/scores/*"))["fd_dinov2_small"]
    again = dit.ok("run", "recipe.yaml", out="out", json=True)
    assert (again.err.count(" is already "), "The report is out/report.html" in again.err) == (3, True)
    assert json.loads(again.out)["fd_dinov2_small"] == pytest.approx(stored, rel=1e-3)
    for step, lost in ((3, "out/latents/shard-00001.tar"), (4, "out/latents")):
        shutil.move(lost, f"lost-{step}")
        dit.ok("encode", "images", "out/latents", size=16, shard_size=3, precision="fp32")
        dit.ok("train", "recipe.yaml", data="out/latents", out="out/run", steps=step)
    assert losses("out/run") == pytest.approx(read_json(FIXTURES / "format-2/continued.json")["image"], rel=1e-2)


def test_a_likelihood_of_format_1_is_found(dit):
    shutil.copytree(FIXTURES / "format-1-text", ".", dirs_exist_ok=True)
    (file,) = FIXTURES.glob("format-1-project/nll-*.json")
    Path("sweep/plaid/run/scores").mkdir()
    shutil.copy(file, "sweep/plaid/run/scores")
    assert dit.json("nll", "sweep/plaid/run", "tokens", count=2, steps=2) == read_json(file)


@pytest.mark.parametrize(
    ("kind", "recipe", "shards", "steps", "flags"),
    [("image", "recipe.yaml", "latents", 4, {}), ("text", "text.yaml", "tokens", 8, {"source": "documents.txt"})],
)
def test_format_2_is_done_and_continues_and_scores_as_it_did_then(dit, kind, recipe, shards, steps, flags):
    shutil.copytree(FIXTURES / "format-2", ".", dirs_exist_ok=True)
    out = Path(f"{kind}-run")
    (file,) = out.glob("samples/*/scores/*.json")
    metric, value = next(iter(read_json(file).items()))
    assert dit.ok("run", recipe, out=out, **flags).err.count(" is already ") == 4
    assert dit.json("status", out)[0]["score"]["value"] == value
    shutil.rmtree(out / "samples")
    assert dit.json("run", recipe, out=out, **flags)[metric] == pytest.approx(value, rel=1e-3)
    dit.ok("train", recipe, data=out / shards, out=out / "run", steps=steps)
    assert losses(out / "run") == pytest.approx(read_json("continued.json")[kind], rel=1e-4)


def test_a_likelihood_of_format_2_is_found_and_is_what_it_was(dit):
    shutil.copytree(FIXTURES / "format-2/text-run", "text")
    (file,) = Path("text/run/scores").iterdir()
    stored, command = read_json(file), ("nll", "text/run", "text/tokens", "--count=2", "--steps=2")
    assert dit.json(*command) == stored
    file.unlink()
    assert dit.json(*command)["nll"] == pytest.approx(stored["nll"], rel=1e-4)


def test_format_3_is_done_and_samples_and_continues_as_it_did_then(dit):
    shutil.copytree(FIXTURES / "format-3", ".", dirs_exist_ok=True)
    shutil.copytree(FIXTURES / "format-2/images", "images")
    assert (
        "already complete"
        in dit.ok("encode", "images", "latents", size=32, vae="vae", crops=True, precision="fp32").err
    )
    how = {"count": 2, "steps": 3, "sampler": "sde", "guidance": 2, "guide": "path-drop", "ema_width": 0.07}
    assert "already complete" in dit.ok("sample", "run", "samples", **how).err
    dit.ok("sample", "run", "again", precision="fp32", **how)
    for stored, again in zip(read_shards("samples"), read_shards("again"), strict=True):
        assert abs(stored["png"].astype(int) - again["png"]).max() <= 1
    dit.ok("train", "recipe.yaml", data="latents", out="run", steps=4)
    assert losses("run") == pytest.approx(read_json("continued.json"), rel=1e-4)
