import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_fidelity
from PIL import Image

from dit.metrics import inception
from tests.support import Dit, flip_byte, picture, read_json, read_shards, write_class_folders

DINO = {"features": "dinov2-small"}


@pytest.fixture(scope="module")
def samples(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("samples")
    Dit().ok("sample", trained, folder, count=6, steps=2, shard_size=4, npz=True)
    return folder


def pictures(seeds, size=32):
    return np.stack([picture(seed, (size, size)) for seed in seeds])


@pytest.mark.slow
def test_scores_equal_torch_fidelitys_on_the_same_weights_and_are_not_called_fid(dit, stand_in, tmp_path):
    for seed, name in enumerate("ab"):
        write_class_folders(tmp_path / name, classes=2, per_class=4, size=(32, 32), seed=seed)
    ours = dit.json("fid", "a", "b", weights=stand_in)
    theirs = torch_fidelity.calculate_metrics(
        **{"input1": "a", "input2": "b", "samples_find_deep": True, "feature_extractor_weights_path": str(stand_in)},
        **{"fid": True, "isc": True, "prc": True, "isc_splits": 1, "feature_extractor": "inception-v3-compat"},
        **{"cuda": False, "cache": False, "verbose": False, "save_cpu_ram": True},
    )
    assert ours["fd_stand_in"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-4)
    assert ours["classifier_score_stand_in"] == pytest.approx(theirs["inception_score_mean"], rel=1e-5)
    assert (ours["precision_stand_in"], ours["recall_stand_in"]) == (theirs["precision"], theirs["recall"])
    assert not {"fid", "sfid", "inception_score", "precision", "recall"} & ours.keys()
    table = dit.ok("fid", "a", "b", weights=stand_in)
    assert "FID" not in table.out
    assert "not the 2015 Inception" in table.err
    assert "only 8 samples" in table.err


@pytest.mark.slow
def test_adms_stored_statistics_are_used_with_the_2015_weights_and_only_with_them(dit, stand_in, monkeypatch):
    generated = pictures(range(5))
    features = inception.Inception(stand_in).eval()(torch.from_numpy(generated))
    stored = {}
    for suffix, name, shift in (("", "pooled", 0.5), ("_s", "spatial", 0.1)):
        values = features[name].double().numpy()
        stored |= {f"mu{suffix}": values.mean(0) + shift, f"sigma{suffix}": np.cov(values, rowvar=False)}
    np.savez("samples.npz", generated)
    np.savez("reference.npz", arr_0=generated[::-1], **stored)
    np.savez("statistics.npz", mu=stored["mu"], sigma=stored["sigma"])

    against_itself = dit.json("fid", "samples.npz", "reference.npz", weights=stand_in)
    assert against_itself["reference"]["statistics"] == "computed"
    assert against_itself["fd_stand_in"] < 1e-4
    assert "only the 2015 Inception" in dit.refuses("fid", "samples.npz", "statistics.npz", weights=stand_in)

    monkeypatch.setattr(inception, "SHA256", hashlib.sha256(stand_in.read_bytes()).hexdigest())
    score = dit.json("fid", "samples.npz", "reference.npz", weights=stand_in)
    assert (score["fid"], score["sfid"]) == pytest.approx((2048 * 0.5**2, 2023 * 0.1**2), rel=1e-4)
    assert (score["precision"], score["recall"], score["reference"]["statistics"]) == (1, 1, "stored")
    table = dit.ok("fid", "samples.npz", "statistics.npz", weights=stand_in).out
    assert table.split()[:2] == ["FID-5", f"{score['fid']:.4f}"]
    assert "stored statistics" in table
    itself = dit.json("fid", "reference.npz", "reference.npz", weights=stand_in)
    assert (itself["fid"], itself["sfid"]) == pytest.approx((0, 0), abs=1e-6)


def test_shards_npz_and_folder_give_one_score_at_any_batch_size_and_it_carries_its_protocol(dit, samples, source):
    Path("folder").mkdir()
    for sample in read_shards(samples):
        Image.fromarray(sample["png"]).save(f"folder/{sample['__key__']}.png")
    flags = DINO | {"reference_count": 5}
    score = dit.json("fid", samples, source, **flags)
    for form, batch in ((samples / "samples.npz", 1), ("folder", 4)):
        assert dit.json("fid", form, source, batch=batch, **flags)["fd_dinov2_small"] == pytest.approx(
            score["fd_dinov2_small"], rel=1e-5
        )
    assert score["samples"]["settings"] == read_json(samples / "manifest.json")["settings"]
    assert (score["samples"]["count"], score["reference"]["count"]) == (6, 5)
    assert [read_json(file) for file in (samples / "scores").iterdir()] == [score]


def test_a_references_statistics_are_cached_until_its_images_change(dit, tmp_path):
    reference = write_class_folders(tmp_path / "reference", classes=1, per_class=3)
    for seed in range(2):
        np.savez(f"{seed}.npz", pictures([seed, 10]))
    first = dit.ok("fid", "0.npz", reference, **DINO)
    assert "Reference images" in first.err
    shutil.rmtree("0.npz.scores")
    again = dit.ok("fid", "0.npz", reference, **DINO)
    assert "Reference images" not in again.err
    assert again.out == first.out
    picture(50).save(reference / "class0/c0_00.png")
    changed = dit.ok("fid", "0.npz", reference, **DINO)
    assert "Reference images" in changed.err
    assert changed.out != first.out


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path("s/manifest.json").unlink, "is incomplete"),
        (Path("s/shard-00001.tar").unlink, "shard-00001.tar is missing"),
        (lambda: flip_byte("s/shard-00001.tar", 1600), "shard-00001.tar does not match"),
        (lambda: shutil.copy("s/shard-00000.tar", "s/shard-00002.tar"), "shard-00002.tar is not in the manifest"),
    ],
)
def test_incomplete_or_mixed_samples_are_refused(dit, samples, source, spoil, message):
    shutil.copytree(samples, "s")
    spoil()
    assert message in dit.refuses("fid", "s", source, **DINO)


def test_inputs_that_would_give_a_wrong_score_are_refused(dit, samples, source, latents):
    np.savez("large.npz", pictures(range(3), size=64))
    np.savez("floats.npz", pictures(range(3)) / 255)
    np.savez("channels-first.npz", pictures(range(3)).transpose(0, 3, 1, 2).copy())
    Path("cut.npz").write_bytes(Path("large.npz").read_bytes()[:999])
    assert "32 px, but large.npz is 64 px" in dit.refuses("fid", samples, "large.npz", **DINO)
    assert "must be uint8" in dit.refuses("fid", "floats.npz", source, **DINO)
    assert "must be uint8" in dit.refuses("fid", "channels-first.npz", source, **DINO)
    assert "not a whole .npz" in dit.refuses("fid", "cut.npz", source, **DINO)
    assert "squares of one size" in dit.refuses("fid", source, source, **DINO)
    assert "is a latents folder" in dit.refuses("fid", samples, latents, **DINO)
    assert "is cut short" in dit.refuses("fid", samples, source, weights="cut.npz")
