import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dit.weights.native import DEFAULT_VAE
from pipeline.sources.pixels import centre_crop
from tests.support import losses, read_json, read_shards, relative_error, write_class_folders


@pytest.mark.slow
def test_latents_of_real_photographs_are_within_1_percent_of_float32(dit, photos):
    """Six of them, as each takes a core up to a minute. `make bench ARGS=accuracy` compares every one."""
    from diffusers import AutoencoderKL

    files = sorted(photos.glob("n*/*.JPEG"))[::26]
    Path("some").mkdir()
    for file in files:
        Path("some", file.name).symlink_to(file)
    dit.ok("encode", "some", "latents")

    reference = AutoencoderKL.from_pretrained(DEFAULT_VAE).requires_grad_(False)
    pixels = np.stack([centre_crop(Image.open(file), 256) for file in files])
    views = [torch.from_numpy(view.copy()).permute(2, 0, 1) / 127.5 - 1 for x in pixels for view in (x, x[:, ::-1])]
    expected = torch.cat([0.18215 * reference.encode(view[None]).latent_dist.mean for view in views])
    stored = np.concatenate([example["moments.npy"][:, 0] for example in read_shards("latents")])
    assert relative_error(stored, expected) < 0.01


@pytest.mark.slow
def test_real_photographs_go_through_every_stage_at_256_px(dit, photos, tiny_vae, stand_in):
    dit.ok("encode", photos, "latents", vae=tiny_vae, shard_size=64)
    examples = read_shards("latents")
    assert [example["__key__"] for example in examples] == [file.stem for file in sorted(photos.glob("n*/*.JPEG"))]

    small = {"model.depth": 2, "model.width": 64, "model.heads": 2, "global_batch": 8, "learning_rate": 3e-3}
    dit.ok("train", "dit-xl2-256", data="latents", out="run", steps=40, log_every=10, ema_decay=0.5, **small)
    assert losses("run")[-1] < 0.7 * losses("run")[0]
    dit.ok("sample", "run", "samples", count=4, steps=10, guidance=1.5)
    samples = read_shards("samples")
    assert {sample["png"].shape for sample in samples} == {(256, 256, 3)}
    assert {sample["cls"] for sample in samples} <= {example["cls"] for example in examples}
    score = dit.json("fid", "samples", photos, weights=stand_in, reference_count=16)
    assert 0 < score["fd_stand_in"] < 1e4
    assert score["samples"]["size"] == score["reference"]["size"] == 256


def test_a_recipe_runs_every_stage_once_and_a_longer_run_gets_samples_of_its_own(dit, tiny_vae):
    flags = {"out": "out {1} é", "encode.vae": tiny_vae, "sample.count": 4, "sample.steps": 2, "fid.reference_count": 4}
    dit.ok("run", "quickstart", dry_run=True, **flags)
    assert "does not divide" in dit.refuses("run", "quickstart", **flags, **{"train.micro_batch": 7})
    assert "does not exist" in dit.refuses("run", "quickstart", reference="nowhere.npz", **flags)
    assert not Path(flags["out"]).exists()

    score = dit.json("run", "quickstart", **flags, **{"train.steps": 3})
    written = {file: file.stat().st_mtime_ns for file in Path(flags["out"]).rglob("*")}
    assert dit.json("run", "quickstart", **flags, **{"train.steps": 3}) == score
    assert written == {file: file.stat().st_mtime_ns for file in Path(flags["out"]).rglob("*")}
    later = dit.json("run", "quickstart", **flags, **{"train.steps": 5})
    assert [record["samples"]["settings"]["weights"]["step"] for record in (score, later)] == [3, 5]
    assert dit.json("run", "quickstart", **flags, **{"train.steps": 3}) == score
    assert "Did you mean" in dit.refuses(
        "fid", f"{flags['out']}/samples", "embedded:fashion-mnist", size=32, dry_run=True
    )
    assert "/latents" in dit.refuses("train", "quickstart", data=flags["out"])


def test_images_left_out_of_training_are_left_out_of_the_reference(dit, recipe, tiny_vae, tmp_path):
    source = write_class_folders(tmp_path / "source", classes=3, per_class=2)
    (source / "class0/empty.jpg").touch()
    flags = {"source": source, "out": "out", "encode.vae": tiny_vae, "encode.skip_unreadable": True, "train.steps": 1}
    flags |= {"sample.count": 2, "sample.steps": 2, "fid.features": "dinov2-small"}
    assert "empty.jpg" in dit.refuses("run", recipe, reference=source, **flags)
    assert not Path("out").exists()
    assert dit.json("run", recipe, **flags)["reference"]["count"] == 6


@pytest.mark.slow
def test_make_passes_paths_as_they_are_and_the_command_ends_quietly(source, tiny_vae, tmp_path):
    out = tmp_path / 'it\'s a "folder"; `false` $HOME'
    root = Path(__file__).parents[2]
    variables = [f"SOURCE={source}", f"OUT={out}", f"ARGS=--size 32 --vae {tiny_vae}"]
    done = subprocess.run(["make", "-C", root, "encode-latents", *variables], check=True, stderr=subprocess.PIPE)
    assert read_json(out / "manifest.json")["count"] == 30
    assert done.stderr.decode().splitlines()[-1] == f"{out} holds 30 images."
