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
