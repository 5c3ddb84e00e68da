"""Nothing is deleted or overwritten unless it is proved to be ours and superseded."""

import shutil
from pathlib import Path

import pytest

from tests.support import FIXTURES, assert_same_state, flip_byte, losses, read_shards, write_class_folders, write_sweep

NEWEST = Path("run/checkpoints/step-00000020")


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def train(dit, recipe, latents, trained):
    shutil.copytree(trained, "run")
    return lambda status, **flags: dit.exits(status, "train", recipe, data=latents, out="run", **flags).err


def lose(*patterns):
    for path in (path for pattern in patterns for path in list(Path("run").glob(pattern))):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        (["checkpoints"], "had reached step 20"),
        (["checkpoints", "manifest.json"], "had reached step 20"),
        (["checkpoints", "saved.json"], "had reached step 20"),
        (["checkpoints", "saved.json", "manifest.json"], "had reached step 20"),
        (["checkpoints/*/manifest.json"], "has lost its manifest.json"),
        (["checkpoints/*20/manifest.json", "saved.json"], "move the folder away to resume from step 15"),
        (["checkpoints/*20/ema.safetensors"], "is missing"),
        (["settings.json"], "already holds other files"),
    ],
)
def test_a_run_that_has_lost_something_is_refused_and_left_as_it_is(train, lost, cause):
    lose(*lost)
    before = files_in("run")
    assert cause in train(2)
    assert files_in("run") == before


def test_an_older_checkpoint_without_its_manifest_and_a_users_notes_outlive_pruning(train):
    lose("checkpoints/*10/manifest.json")
    train(0, steps=22, checkpoint_every=1, snapshot_every=100)
    (notes := Path("run/checkpoints/step-00000021/notes.txt")).write_text("mine")
    train(0, steps=24, checkpoint_every=1, snapshot_every=100)
    assert (list(notes.parent.iterdir()), Path("run/checkpoints/step-00000010/ema.safetensors").exists()) == (
        [notes],
        True,
    )


def test_going_back_a_checkpoint_says_so_and_keeps_the_log(train, trained):
    shutil.rmtree(NEWEST)
    assert "the checkpoint of step 20 is gone" in train(0)
    assert Path("run/metrics-to-step-00000020.jsonl").read_bytes() == (trained / "metrics.jsonl").read_bytes()
    assert losses("run") == losses(trained)
    assert_same_state("run", trained, 20)


def test_another_runs_checkpoint_is_neither_resumed_nor_pruned(dit, train, recipe, latents):
    dit.ok("train", recipe, data=latents, out="other", seed=1, steps=1)
    shutil.copytree("other/checkpoints/step-00000001", "run/checkpoints/step-00000001")
    assert "is not this run's: train.seed is 1 there" in train(2, steps=25)
    lose("checkpoints/*01/raw.safetensors", "checkpoints/*01/exp*")  # as a snapshot
    assert "is not this run's" in train(2)
    shutil.move("run/checkpoints/step-00000001", "away")
    shutil.copytree(NEWEST, NEWEST.with_name("step-00000022"))
    assert "it is of step 20" in train(2, steps=25)


def test_a_damaged_file_of_weights_is_refused_by_its_own_path_too(dit, train):
    dit.ok("export", "run", "exported")
    exported = Path("exported/transformer/diffusion_pytorch_model.safetensors")
    for file in (NEWEST / "ema.safetensors", exported):
        flip_byte(file, -1)
        assert "does not match its checksum" in dit.refuses("sample", file, "samples", count=1, steps=2)
    assert "does not match its checksum" in train(2)


def test_an_edited_export_is_not_written_over(dit, trained):
    dit.ok("export", trained, "exported")
    Path("exported/model_index.json").write_text("{}")
    assert "has changed since the export" in dit.refuses("export", trained, "exported")


def test_a_users_own_npz_is_kept(dit, trained):
    dit.ok("sample", trained, "out", count=2, steps=2)
    Path("out/samples.npz").write_text("mine")
    assert "is not as dit-suite wrote it" in dit.refuses("sample", trained, "out", count=2, steps=2, npz=True)
    assert Path("out/samples.npz").read_text() == "mine"


def test_a_users_own_report_is_kept(dit, train):
    mine = {Path("run/report.csv"): b"run,step\n", Path("run/report.html"): b"<p>mine"}
    for file, content in mine.items():
        file.write_bytes(content)
        assert "The report is run/dit-report.html" in dit.ok("report", "run").err
        assert file.read_bytes() == content
    assert "left alone" in dit.refuses("report", "run", out="run/report.html")
    for file in mine:
        file.unlink()
    assert "The report is run/report.html" in dit.ok("report", "run").err
    train(0, steps=21)
    shutil.rmtree("run/.dit-reports")  # as format 1 left it
    assert "The report is run/report.html" in dit.ok("report", "run").err
    with Path("run/report.csv").open("a") as table:
        table.write("my note\n")
    dit.ok("report", "run")
    assert "my note" in Path("run/report.csv").read_text()


def test_a_run_and_a_sweep_keep_the_users_files_in_their_folder(dit, recipe, latents, source, tiny_vae, tiny_dinov2):
    Path("project").mkdir()
    for name in ("report.csv", "report.html", "sweep.json"):
        Path("project", name).write_text("mine")
    sweep = write_sweep(recipe, latents)
    assert "was not written by dit-suite" in dit.refuses("sweep", sweep, out="project")
    shutil.move("project/sweep.json", "sweep.json")
    flags = {"encode.vae": tiny_vae, "encode.shard_size": 12, "train.steps": 1, "sample.count": 2, "sample.steps": 2}
    scoring = {"fid.features": "dinov2-small", "fid.weights": tiny_dinov2}
    dit.ok("run", recipe, source=source, data=latents, out="project", **flags, **scoring)
    assert [Path(name).read_text() for name in ("project/report.csv", "project/report.html", "sweep.json")] == [
        "mine"
    ] * 3
    assert Path("project/dit-report.html").exists()


def test_an_output_inside_its_source_is_refused_first_and_old_ones_there_spoil_nothing(dit, recipe, tiny_vae):
    images = write_class_folders(Path("images"), 3, 2)
    before, flags = files_in(images), {"size": 32, "vae": tiny_vae}
    assert "is inside images" in dit.refuses("run", recipe, source=images, out="images/runs/first")
    assert "is inside images" in dit.refuses("encode", images, "images/latents", **flags)
    assert "is inside images" in dit.refuses("tokenize", images, "images/tokens")
    assert files_in(images) == before
    shutil.copytree(FIXTURES / "format-1/samples", "images/samples")
    dit.ok("encode", images, "latents", **flags)
    assert [each["cls"] for each in read_shards("latents")] == [0, 0, 1, 1, 2, 2]


def test_shards_that_have_lost_their_manifest_are_not_joined_by_others(dit, source, latents, tiny_vae):
    shutil.copytree(latents, "latents")
    Path("latents/manifest.json").unlink()
    assert "shard_size is 12 there" in dit.refuses("encode", source, "latents", size=32, vae=tiny_vae, shard_size=30)
    dit.ok("encode", source, "latents", size=32, vae=tiny_vae, shard_size=12)
    assert len(read_shards("latents")) == 30
