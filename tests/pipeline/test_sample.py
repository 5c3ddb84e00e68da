import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import dit as package
from dit.execution import Execution
from dit.kernels import activation
from dit.models.vae import VAE
from dit.objectives.ddpm.samplers import DDIM
from dit.objectives.guidance import guided
from dit.randomness import RowRandom
from dit.weights.native import Description, Latents
from pipeline.folders.weights import prepare_for_sampling
from pipeline.settings.sampling import SampleSettings
from pipeline.tasks.images.generator import choose_labels
from tests.support import random_model, read_json, read_shards, relative_error, sample_with

QUICK = {"count": 11, "steps": 4, "shard_size": 4, "guidance": 1.5, "precision": "fp32"}


def pixels_and_labels(folder):
    samples = read_shards(folder)
    assert [int(sample["__key__"]) for sample in samples] == list(range(len(samples)))
    return np.stack([sample["png"] for sample in samples]).astype(int), [sample["cls"] for sample in samples]


def test_shards_preview_and_npz_hold_the_same_samples_and_name_their_weights(dit, trained, tiny_vae):
    dit.ok("sample", trained, "out", **QUICK)
    assert "Sampling" not in dit.ok("sample", trained, "out", npz=True, **QUICK).err
    pixels, labels = pixels_and_labels("out")
    assert pixels.shape == (11, 32, 32, 3)
    with np.load("out/samples.npz") as arrays:
        assert arrays["arr_0"].dtype == np.uint8
        assert np.array_equal(arrays["arr_0"], pixels)
        assert arrays["arr_1"].tolist() == labels
    assert np.array_equal(np.asarray(Image.open("out/preview.png"))[32:, :32], pixels[10])
    settings = read_json("out/manifest.json")["settings"]
    ema = hashlib.sha256((trained / "checkpoints/step-00000020/ema.safetensors").read_bytes()).hexdigest()
    assert {"kind": "ema", "step": 20, "sha256": ema}.items() <= settings["weights"].items()
    protocol = {"sampler": "ddpm", "guided_channels": 3, "labels": "random", "seed": 0, "decoder": str(tiny_vae)}
    assert (protocol | QUICK).items() <= settings.items()


def test_the_command_computes_what_the_library_does(dit, trained, tiny_vae):
    flags = {"sampler": "ddim", "guided_channels": 4, "seed": 5, "step": 15, "no_ema": True, "labels": "balanced"}
    dit.ok("sample", trained, "out", **QUICK, **flags)
    x, y = RowRandom.of(torch.arange(11), "sample", 5).normal("start", (4, 4, 4)), torch.arange(11) % 3
    latents = sample_with(DDIM, guided(package.load(trained, step=15, ema=False), 1.5, 4, null_label=3), 4, x, y)
    expected = VAE(str(tiny_vae), 0.18215, torch.device("cpu")).decode(latents).result()
    pixels, labels = pixels_and_labels("out")
    assert labels == y.tolist()
    assert np.abs(pixels - expected.numpy()).max() <= 1


def test_sample_i_depends_only_on_the_seed_and_i(dit, trained):
    dit.ok("sample", trained, "a", **QUICK)
    dit.ok("sample", trained, "b", **QUICK | {"count": 14, "shard_size": 5}, batch=3, ranks_per_node=2)
    dit.ok("sample", trained, "c", **QUICK, seed=1)
    (a, a_labels), (b, b_labels), (c, _) = map(pixels_and_labels, "abc")
    assert (len(b), b_labels[:11]) == (14, a_labels)
    assert np.abs(a - b[:11]).max() <= 1
    assert np.abs(a - c).mean() > 5


def test_a_restart_keeps_to_its_weights_while_the_run_moves_on(dit, trained, recipe, latents):
    shutil.copytree(trained, "run")
    dit.ok("sample", "run", "out", **QUICK)
    before = Path("out/shard-00001.tar").read_bytes()
    Path("out/shard-00001.tar").unlink()
    dit.ok("train", recipe, data=latents, out="run", steps=35)
    assert "is for step 20" in dit.ok("sample", "run", "out", **QUICK).err
    assert Path("out/shard-00001.tar").read_bytes() == before
    assert "weights.step is 20 there and 35 here" in dit.refuses("sample", "run", "out", step=35, **QUICK)
    assert "guidance is 1.5 there and 2.0 here" in dit.refuses("sample", "run", "out", **QUICK | {"guidance": 2})


def test_a_protocol_sets_the_papers_values_and_any_departure_drops_its_name(dit, authors_weights):
    torch.save(authors_weights, "authors.pt")

    def plan(**flags):
        return yaml.safe_load(dit.ok("sample", "authors.pt", "out", heads=4, dry_run=True, **flags).out)["sample"]

    headline = {"count": 50_000, "steps": 250, "guidance": 1.5, "guided_channels": 3, "protocol": "dit-guided"}
    assert (headline | {"decoder": "stabilityai/sd-vae-ft-ema"}).items() <= plan(protocol="dit-guided").items()
    assert plan(protocol="dit-scaling")["decoder"] == "stabilityai/sd-vae-ft-mse"
    assert plan(protocol="dit-sampling-compute", steps=16)["protocol"] == "dit-sampling-compute"
    assert plan(protocol="dit-guided", count=10_000)["protocol"] is None


def test_labels_come_evenly_from_the_classes_that_were_trained_or_asked_for(dit, trained):
    description = Description(model=random_model().config, kind="ema", latents=Latents(unseen_labels=(0, 3)))
    shares = choose_labels(SampleSettings(), description, torch.arange(30_000)).bincount() / 30_000
    assert shares.tolist() == pytest.approx([0, 1 / 3, 1 / 3, 0, 1 / 3], abs=0.01)
    asked = SampleSettings(classes=(3, 1), labels="balanced")
    assert choose_labels(asked, description, torch.arange(3)).tolist() == [3, 1, 3]
    assert "from 0 to 2" in dit.refuses("sample", trained, "out", classes=3)


@pytest.mark.slow
def test_the_authors_file_samples_with_the_mse_decoder(dit, authors_weights):
    torch.save(authors_weights, "authors.pt")
    assert "--heads" in dit.refuses("sample", "authors.pt", "out")
    dit.ok("sample", "authors.pt", "out", heads=4, count=1, steps=2, decoder="mse")
    assert pixels_and_labels("out")[0].shape == (1, 64, 64, 3)


@pytest.mark.slow
def test_compiled_blocks_with_the_fused_activation_share_one_graph_and_change_nothing(monkeypatch):
    from torch._dynamo.utils import counters

    model, inputs = random_model(), (torch.randn(2, 4, 4, 4), torch.tensor([3, 900]), torch.tensor([0, 5]))
    expected = model(*inputs)
    monkeypatch.setattr("dit.models.layers.activated", lambda x, w, b, *_: activation.linear_gelu_fused(x, w, b))
    torch.compiler.reset()
    counters.clear()
    with torch.no_grad():
        compiled = prepare_for_sampling(model, torch.device("cpu"), Execution(compile=True))
        assert relative_error(compiled(*inputs), expected) < 1e-5
    assert counters["stats"]["unique_graphs"] == 1


def test_guidance_is_refused_where_the_null_class_was_never_trained(dit, recipe, latents):
    dit.ok("train", recipe, data=latents, out="run", steps=1, label_dropout=0)
    assert "null class" in dit.refuses("sample", "run", "out", **QUICK)
    dit.ok("sample", "run", "out", **QUICK | {"guidance": 1})
