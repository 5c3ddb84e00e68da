import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dit.execution import Execution
from dit.models.vae import VAE
from dit.weights.native import DEFAULT_VAE
from pipeline.sources.pixels import centre_crop
from tests.support import (
    encoded,
    picture,
    read_json,
    read_shards,
    relative_error,
    started,
    write_class_folders,
)
from tests.waiting import wait_for


@pytest.fixture
def tiny(tiny_vae):
    return {"size": 32, "vae": tiny_vae, "shard_size": 12}


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_stock_webdataset_reads_the_shards_and_the_manifest_describes_them(latents, tiny_vae):
    examples, manifest = read_shards(latents), read_json(latents / "manifest.json")
    expected = [(f"c{label}_{number:02d}", label) for label in range(3) for number in range(10)]
    assert [(example["__key__"], example["cls"]) for example in examples] == expected
    assert {(e["moments.npy"].dtype.name, e["moments.npy"].shape) for e in examples} == {("float16", (2, 2, 4, 4, 4))}
    assert (manifest["format_version"], manifest["count"], manifest["classes"]) == (
        3,
        30,
        ["class0", "class1", "class2"],
    )
    assert {"vae": str(tiny_vae), "scale": 0.18215, "crop": "adm-centre", "size": 32}.items() <= manifest[
        "settings"
    ].items()
    assert [file["count"] for file in manifest["files"] if file["name"].endswith(".tar")] == [12, 12, 6]
    for file in manifest["files"]:
        content = (latents / file["name"]).read_bytes()
        assert (len(content), hashlib.sha256(content).hexdigest()) == (file["size"], file["sha256"])


@pytest.mark.slow
def test_real_latents_equal_diffusers_in_both_views_and_decode_to_their_image(dit, tmp_path):
    from diffusers import AutoencoderKL

    write_class_folders(tmp_path / "source", classes=1, per_class=1, size=(90, 70))
    dit.ok("encode", "source", "out", size=64, precision="fp32")
    moments = torch.from_numpy(read_shards("out")[0]["moments.npy"]).float()
    pixels = torch.tensor(centre_crop(Image.open("source/class0/c0_00.png"), 64))
    x = torch.stack([pixels, pixels.flip(1)]).permute(0, 3, 1, 2) / 127.5 - 1
    reference = AutoencoderKL.from_pretrained(DEFAULT_VAE).requires_grad_(False)
    posterior = reference.encode(x).latent_dist
    assert relative_error(moments[:, 0], 0.18215 * posterior.mean) < 5e-4  # float16's rounding
    assert relative_error(moments[:, 1], 0.18215 * posterior.std) < 1e-3
    assert relative_error(moments[0, 0].flip(-1), moments[1, 0]) > 0.2

    expected = (
        (127.5 * reference.decode(moments[:1, 0] / 0.18215).sample + 128).clamp(0, 255).byte().permute(0, 2, 3, 1)
    )
    for mixed, grey_levels in ((False, 0.01), (True, 0.5)):
        decoded = (
            VAE(DEFAULT_VAE, 0.18215, torch.device("cpu"), Execution(precision="bf16" if mixed else "fp32"))
            .decode(moments[:1, 0])
            .result()
        )
        assert (decoded.float() - expected).abs().mean() < grey_levels
        assert relative_error(decoded[0], pixels) < relative_error(decoded[0], pixels.flip(1)) / 5


def test_three_workers_write_the_same_bytes_as_one(dit, source, latents, tiny):
    dit.ok("encode", source, "out", ranks_per_node=3, **tiny)
    assert contents("out") == contents(latents)


@pytest.mark.slow
def test_a_killed_run_is_incomplete_until_it_is_finished(dit, recipe, tiny, tmp_path):
    source = write_class_folders(tmp_path / "source", classes=3, per_class=100)
    tiny["shard_size"] = 7
    with started("encode", source, "out", **tiny):
        wait_for(Path("out/pieces/00002.json").exists)
    assert "is incomplete" in dit.refuses("train", recipe, data="out", out="run")
    finished_before = Path("out/shard-00000.tar").stat().st_mtime_ns
    dit.ok("encode", source, "out", **tiny)
    dit.ok("encode", source, "undisturbed", **tiny)
    assert contents("out") == contents("undisturbed")
    assert Path("out/shard-00000.tar").stat().st_mtime_ns == finished_before


def test_running_again_remakes_only_what_is_missing(dit, source, latents, tiny):
    shutil.copytree(latents, "out")
    assert "already complete" in dit.ok("encode", source, "out", **tiny).err
    Path("out/shard-00001.tar").unlink()
    assert "Encoding 12 images" in dit.ok("encode", source, "out", **tiny).err
    assert contents("out") == contents(latents)


def test_a_folder_of_other_settings_images_or_files_is_refused(dit, source, latents, tiny):
    assert "size is 32 there and 64 here" in dit.refuses("encode", source, latents, **tiny | {"size": 64})
    shutil.copytree(source, "moved")
    assert "already complete" in dit.ok("encode", "moved", latents, **tiny).err
    picture(99, (80, 80)).save("moved/class1/c1_05.png")
    assert "shard-00001.tar was made from them" in dit.refuses("encode", "moved", latents, **tiny)
    picture(99).save("moved/class1/new.png")
    assert "source.images is 30 there and 31 here" in dit.refuses("encode", "moved", latents, **tiny)
    assert "holds other files" in dit.refuses("encode", source, "moved", **tiny)


def test_an_unreadable_image_is_named_before_any_work_and_left_out_only_on_request(dit, source, latents, tiny):
    shutil.copytree(source, "source")
    Path("source/class2/c2_09.png").write_text("404 not found")
    assert "class2/c2_09.png" in dit.refuses("encode", "source", "out", **tiny)
    assert not list(Path("out").glob("*.tar"))
    assert "c2_09.png" in dit.ok("encode", "source", "out", skip_unreadable=True, **tiny).err
    assert read_json("out/manifest.json")["files"][2]["skipped"] == ["class2/c2_09.png"]
    for ours, whole in zip(read_shards("out"), read_shards(latents)[:-1], strict=True):
        assert ours["__key__"] == whole["__key__"]
        assert np.array_equal(ours["moments.npy"], whole["moments.npy"])


def test_repairing_a_truncated_image_keeps_the_finished_shards(dit, source, latents, tiny):
    shutil.copytree(source, "source")
    Path("source/class2/c2_09.png").write_bytes(encoded(picture(0), "PNG")[:300])
    assert "c2_09.png (image file is truncated" in dit.refuses("encode", "source", "out", **tiny)
    shutil.copy(source / "class2/c2_09.png", "source/class2")
    assert "Encoding 6 images" in dit.ok("encode", "source", "out", **tiny).err
    assert read_json("out/manifest.json")["files"] == read_json(latents / "manifest.json")["files"]


@pytest.mark.slow
def test_with_no_source_the_embedded_sample_is_encoded_where_quickstart_finds_it(dit, tiny_vae):
    assert "SOURCE=/path/to/imagenet" in dit.ok("encode", "", "", vae=tiny_vae).err
    assert read_json("data/fashion-mnist-32/manifest.json")["count"] == 2000
    dit.ok("train", "quickstart", steps=1)


def test_the_site_file_names_the_source_and_the_folder(dit, source, tiny_vae, monkeypatch):
    Path("site.yaml").write_text(f"imagenet: {source}\ndata: shards\nencode:\n  vae: {tiny_vae}\n")
    monkeypatch.setenv("DIT_SITE", "site.yaml")
    dit.ok("encode", size=32)
    assert read_json("shards/imagenet-32/manifest.json")["count"] == 30
