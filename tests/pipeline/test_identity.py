"""Inputs and results are known by their content: a change is noticed, and a move or a copy is none."""

import csv
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from dit.weights.native import DIFFUSERS_WEIGHTS
from pipeline.cli.main import main
from pipeline.identity import code
from pipeline.identity.networks import PAPERS_ENCODER, PAPERS_VAES, known_vae
from pipeline.sources.folders import FolderSource
from pipeline.sources.source import Entry
from tests.support import command_line, flip_byte, picture, read_json, read_shards, write_sweep

PROJECT = {
    "source": "images",
    "reference": "reference",
    "encode": {"size": 16, "vae": "vae", "shard_size": 2, "precision": "fp32"},
    "model": {"depth": 1, "width": 8, "heads": 2, "patch": 1},
    "train": {"steps": 4, "global_batch": 2, "learning_rate": 0.01, "checkpoint_every": 2, "log_every": 1},
    "sample": {"count": 4, "steps": 2, "shard_size": 2, "precision": "fp32"},
    "fid": {"features": "dinov2-small"},
}


def write_bitmaps(folder, seed, names=("a/0", "a/1", "b/0", "b/1")):
    """Any two have the same size, and as after `cp -p`, the same time."""
    for name in names:
        (file := Path(folder, f"{name}.bmp")).parent.mkdir(parents=True, exist_ok=True)
        picture((seed, *name.encode()), (16, 16)).save(file)
        os.utime(file, (1e9, 1e9))


def retrain(vae, half=""):
    tensors = load_file(file := Path(vae, DIFFUSERS_WEIGHTS))
    save_file({name: 1.25 * x if name.startswith(half) else x.clone() for name, x in tensors.items()}, file)


@pytest.fixture
def project(tiny_vae, tiny_dinov2, monkeypatch):
    """A folder with all its inputs inside, named by relative paths. The test runs in it."""
    Path("project").mkdir()
    monkeypatch.chdir("project")
    write_bitmaps("images", 0)
    write_bitmaps("reference", 1)
    shutil.copytree(tiny_vae, "vae")
    Path("recipe.yaml").write_text(yaml.safe_dump(PROJECT | {"fid": PROJECT["fid"] | {"weights": str(tiny_dinov2)}}))


def encode(dit, status=0, **flags):
    return dit.exits(status, "encode", "images", "latents", **PROJECT["encode"] | flags).err


def test_a_changed_reference_scores_every_trial_again(dit, project):
    encode(dit)
    sweep = write_sweep(Path("recipe.yaml").absolute(), "latents", trials=[{"name": "first"}])
    dit.ok("sweep", sweep, out="out")
    (before,) = dit.json("status", "out")
    write_bitmaps("reference", 2)
    write_sweep(Path("recipe.yaml").absolute(), "latents", trials=[{"name": "first"}, {"name": "second"}])
    dit.ok("sweep", sweep, out="out")
    first, second = (status["score"] for status in dit.json("status", "out"))
    assert first == second != before["score"]
    rows = list(csv.DictReader(Path("out/report.csv").read_text("utf-8-sig").splitlines()))
    assert [float(row["fd_dinov2_small"]) for row in rows] == [first["value"]] * 2
    assert (
        read_json(*Path("out/first").glob("samples/*/scores/superseded/*"))["fd_dinov2_small"]
        == before["score"]["value"]
    )
    assert dit.ok("sweep", sweep, out="out").err.count("already scored") == 2


def test_other_images_of_the_same_size_and_time_are_other_data(dit, project):
    encode(dit)
    dit.ok("train", "recipe.yaml", data="latents", out="run")
    write_bitmaps("images", 2)
    assert "have changed since latents/shard-00000.tar" in encode(dit, 2)
    shutil.rmtree("latents")
    encode(dit)
    assert "the shards hold other data" in dit.refuses("train", "recipe.yaml", data="latents", out="run", steps=6)
    write_bitmaps("images", 0)
    shutil.rmtree("latents")
    encode(dit)
    assert "Resuming from step 4" in dit.ok("train", "recipe.yaml", data="latents", out="run", steps=6).err


def test_unchanged_images_are_read_once_and_a_copy_of_them_once_more(dit, project, monkeypatch):
    reads, read = [], FolderSource.read
    monkeypatch.setattr(FolderSource, "read", lambda self, index: reads.append(index) or read(self, index))
    encode(dit)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    assert ("already complete" in encode(dit), len(reads)) == (True, 4)
    shutil.move("images", "original")
    shutil.copytree("original", "images")
    for _ in range(2):
        assert ("already complete" in encode(dit), len(reads)) == (True, 8)


def test_a_moved_and_a_copied_project_are_done_and_go_on(dit, project, monkeypatch):
    score = dit.json("run", "recipe.yaml", out="out")["fd_dinov2_small"]
    for old, new, carry in (("project", "moved", shutil.move), ("moved", "copied", shutil.copytree)):
        monkeypatch.chdir("..")
        carry(old, new)
        monkeypatch.chdir(new)
        again = dit.ok("run", "recipe.yaml", out="out", json=True)
        assert (again.err.count(" is already "), json.loads(again.out)["fd_dinov2_small"]) == (4, score)
    shutil.rmtree("../moved")
    dit.ok("run", "recipe.yaml", out="out", **{"train.steps": 6})
    assert 'alt="fd_dinov2_small against Training step"' in Path("out/report.html").read_text()
    monkeypatch.chdir("..")
    dit.ok("sample", "copied/out/run", "samples", step=4, count=1, steps=2)


def test_a_text_project_moves_with_its_tokenizer(dit, text_recipe, monkeypatch):
    shutil.copytree(Path(code.PACKAGES[2], "sources/data/prose-bpe"), "first/tokenizer")
    for folder, steps in (("first", 1), ("second", 2)):
        with monkeypatch.context() as inside:
            inside.chdir(folder)
            dit.ok("tokenize", "embedded:prose", "tokens", tokenizer="tokenizer")
            dit.ok("train", text_recipe, data="tokens", out="run", tokenizer="tokenizer", steps=steps)
        shutil.move(folder, "second" if steps == 1 else "third")
    dit.ok("sample", "third/run", "samples", count=1, steps=2)


def test_two_vaes_are_never_mixed(dit, project, monkeypatch):
    encode(dit)
    dit.ok("train", "recipe.yaml", data="latents", out="run")
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("images")
        dit.ok("sample", "../run", "../samples", **PROJECT["sample"])
    shutil.copytree("vae", "original")
    retrain("vae", "decoder.")
    Path("samples/shard-00001.tar").unlink()
    assert "the decoder's files differ" in dit.refuses("sample", "run", "samples", **PROJECT["sample"])
    retrain("vae", "encoder.")
    Path("latents/shard-00001.tar").unlink()
    assert "the VAE's weights or config differ" in encode(dit, 2)
    for verb in ("sample", "export"):
        assert "no longer the VAE" in dit.refuses(verb, "run", "new")
    encode(dit, vae="original")
    dit.ok("sample", "run", "samples", decoder="original", **PROJECT["sample"])


@pytest.mark.parametrize("named", [("--protocol=dit-guided",), ()])
def test_other_latents_get_their_own_decoder_under_a_protocol(dit, trained, tiny_vae, named):
    small = {"count": 2, "steps": 2, "guidance": 1.5}
    assert ("decoder" in dit.ok("sample", trained, "out", *named, **small).err) == bool(named)
    assert read_json("out/manifest.json")["settings"]["decoder"] == str(tiny_vae)
    assert "is for Stable Diffusion's latents" in dit.refuses("sample", trained, "other", decoder="mse", **small)


def test_the_xl2_recipe_decodes_other_latents_with_their_own_vae(dit, project):
    recipe = yaml.safe_load(Path("recipe.yaml").read_text())
    Path("recipe.yaml").write_text(yaml.safe_dump(recipe | {"base": "dit-xl2-256"}))
    sampling = dit.json("run", "recipe.yaml", out="out", **{"model.classes": 2})["samples"]["settings"]
    assert (sampling["decoder"], sampling["guidance"], sampling["protocol"]) == (str(Path("vae").absolute()), 1.5, None)


@pytest.mark.slow
def test_the_papers_vaes_are_known_by_their_encoder_and_sdxls_has_its_own_scale(dit, project):
    from diffusers import AutoencoderKL

    for name in PAPERS_VAES.values():
        AutoencoderKL.from_pretrained(name).half().save_pretrained("saved again")
        assert known_vae(name)[1:] == known_vae("saved again")[1:] == (PAPERS_ENCODER, (4, 8, 0.18215, 0))
    encode(dit, vae="stabilityai/sdxl-vae")
    assert read_json("latents/manifest.json")["settings"]["scale"] == 0.13025


def test_a_vae_is_scaled_by_its_own_factor_there_and_back(dit, project):
    from diffusers import AutoencoderKL

    config = Path("vae/config.json")
    config.write_text(json.dumps(read_json(config) | {"scaling_factor": 0.13025}))
    dit.ok("run", "recipe.yaml", out="out")
    pixels = torch.tensor(FolderSource("images", [Entry("a/0.bmp", 0)], []).pixels(0, 16)).permute(2, 0, 1) / 127.5 - 1
    mean = AutoencoderKL.from_pretrained("vae").encode(pixels[None]).latent_dist.mean[0].detach()
    assert torch.allclose(
        torch.tensor(read_shards("out/latents")[0]["moments.npy"][0, 0]).float(), 0.13025 * mean, atol=1e-4
    )
    dit.ok("export", "out/run", "exported")
    assert read_json("exported/vae/config.json")["scaling_factor"] == 0.13025


@pytest.mark.slow
def test_a_change_of_the_code_is_recorded_and_mentioned(dit, project):
    encode(dit)
    dit.ok("train", "recipe.yaml", data="latents", out="run")
    for package in code.PACKAGES:
        shutil.copytree(package, Path("edited", package.name))
    with Path("edited/dit/models/dit.py").open("a") as source:
        source.write("# an idea\n")
    words = [
        sys.executable,
        "-m",
        "pipeline",
        *command_line("train", "recipe.yaml", data="latents", out="run", steps=6),
    ]
    log = subprocess.run(
        words, env=os.environ | {"PYTHONPATH": "edited"}, capture_output=True, text=True, check=True
    ).stderr
    assert "The code has changed since it was written, in dit/models." in log
    first, second = read_json("run/checkpoints/step-00000006/manifest.json")["code"]
    assert (first["sources"], second["from_step"]) == (code.current_code().sources, 4)
    assert "in dit/models" in dit.ok("train", "recipe.yaml", data="latents", out="run", steps=6).err


def test_documents_and_tokenizers_are_known_by_their_content(dit):
    shutil.copytree(Path(code.PACKAGES[2], "sources/data/prose-bpe"), "tokenizer")
    (corpus := Path("corpus")).mkdir()

    def tokenize(status, text):
        (corpus / "a.txt").write_text(text)
        os.utime(corpus / "a.txt", (1e9, 1e9))
        return dit.exits(status, "tokenize", corpus, "tokens", tokenizer="tokenizer").err

    tokenize(0, "The cat sat.")
    assert "have changed since" in tokenize(2, "The dog sat.")
    assert "already complete" in tokenize(0, "The cat sat.")
    table = read_json("tokenizer/tokenizer.json")
    table["model"]["merges"].reverse()
    Path("tokenizer/tokenizer.json").write_text(json.dumps(table))
    assert "the tokenizer's files differ" in tokenize(2, "The cat sat.")


def test_initial_weights_may_go_but_not_be_replaced(dit, recipe, latents, trained):
    flags = {"data": latents, "out": "run", "init_from": "start.safetensors"}
    shutil.copy(trained / "checkpoints/step-00000005/ema.safetensors", "start.safetensors")
    dit.ok("train", recipe, steps=1, **flags)
    shutil.copy(trained / "checkpoints/step-00000010/ema.safetensors", "start.safetensors")
    assert "the initial weights differ" in dit.refuses("train", recipe, steps=2, **flags)
    Path("start.safetensors").unlink()
    dit.ok("train", recipe, steps=2, **flags)


def test_a_score_is_credited_only_to_the_run_that_made_its_weights(dit, project):
    dit.ok("run", "recipe.yaml", out="out")
    dit.ok("train", "recipe.yaml", data="out/latents", out="out/run", steps=8)
    shutil.rmtree("out/run/checkpoints/step-00000004")
    assert dit.json("status", "out")[0]["score"]["step"] == 4
    shutil.move("out/run", "earlier")
    dit.ok("train", "recipe.yaml", data="out/latents", out="out/run", steps=3, seed=1)
    assert dit.json("status", "out")[0]["score"] is None
    dit.ok("report", "out")
    assert "<h2>Samples" not in Path("out/report.html").read_text()


class Walk:
    """Random changes to a project, each followed by `dit run`. What it gives must be what a fresh folder gets."""

    def __init__(self, seed, capfd, monkeypatch):
        self.random, self.capfd, self.patch = random.Random(seed), capfd, monkeypatch
        self.inputs, self.fresh, self.homes = {"images": 0, "reference": 1, "vae": 0, "steps": 4}, {}, 0
        shutil.copytree("vae", "vae-0")
        shutil.copytree("vae", "vae-1")
        retrain("vae-1")

    def edit_images(self):
        self._edit("images", 0)

    def edit_reference(self):
        self._edit("reference", 1)

    def _edit(self, folder, usual):
        self.inputs[folder] = self.random.choice([usual, usual + 2])
        write_bitmaps(folder, self.inputs[folder], ["b/1"])

    def edit_vae(self):
        self.inputs["vae"] = self.random.randrange(2)
        shutil.copy2(f"vae-{self.inputs['vae']}/{DIFFUSERS_WEIGHTS}", "vae")

    def extend(self):
        self.inputs["steps"] = 6

    def move(self):
        self.homes += 1
        old = Path.cwd()
        self.patch.chdir(self.random.choice([shutil.move, shutil.copytree])(old, old.with_name(f"home-{self.homes}")))

    def delete(self):
        if paths := sorted(
            path for path in Path("out").rglob("*") if not {"tensorboard", ".dit-reports"} & {*path.parts}
        ):
            path = self.random.choice(paths)
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def damage(self):
        if files := sorted(file for file in Path("out").rglob("*") if file.suffix in (".tar", ".safetensors", ".npy")):
            flip_byte(self.random.choice(files), -1)

    def run(self, out):
        """The results, or None if it refused."""
        steps = self.inputs["steps"]
        self.capfd.readouterr()
        status = main(command_line("run", "recipe.yaml", out=out, json=True, **{"train.steps": steps}))
        output = self.capfd.readouterr()
        if status:
            assert status == 2, output.err
            return None
        assert main(["status", out, "--json"]) == 0
        shards = [*sorted(Path(out).glob("latents/*.tar")), *sorted(Path(out).glob(f"samples/*{steps}/*.tar"))]
        return {
            "score": json.loads(output.out)["fd_dinov2_small"],
            "credited": json.loads(self.capfd.readouterr().out)[0]["score"]["value"],
            "shards": [file.read_bytes() for file in shards],
            "weights": [
                x.tolist() for x in load_file(f"{out}/run/checkpoints/step-{steps:08d}/ema.safetensors").values()
            ],
        }

    def expected(self):
        if (key := repr(self.inputs)) not in self.fresh:
            with self.patch.context() as patch:
                patch.setenv("XDG_CACHE_HOME", str(Path("fresh/cache").absolute()))
                self.fresh[key] = self.run("fresh")
            shutil.rmtree("fresh")
        return self.fresh[key]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
@pytest.mark.slow
def test_no_edit_move_or_deletion_ends_in_another_result_than_a_fresh_folders(project, capfd, monkeypatch, seed):
    walk, outcomes = Walk(seed, capfd, monkeypatch), []
    changes = [
        walk.edit_images,
        walk.edit_reference,
        walk.edit_vae,
        walk.extend,
        walk.move,
        walk.damage,
        *[walk.delete] * 4,
    ]
    walk.run("out")
    for _ in range(int(os.environ.get("DIT_TEST_WALK", 16))):
        for change in walk.random.choices(changes, k=2):
            change()
        weights = {file: file.read_bytes() for file in Path("out").rglob("ema.safetensors")}
        outcomes.append(result := walk.run("out"))
        if result:
            assert result == walk.expected()
            continue
        assert all(file.read_bytes() == content for file, content in weights.items())
        shutil.rmtree("out")
        assert walk.run("out") == walk.expected()
    assert None in outcomes
    assert any(outcomes)
