import os

# Before torch is imported. Two test workers share two cores, and child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

import gc
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import settings
from safetensors.torch import load_file

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from benchmarks.inputs import random_dinov2
from benchmarks.stand_in import write_stand_in
from infra.launch import processes
from pipeline.settings.base import merge
from tests import forking, imitation
from tests.support import FIXTURES, SPEEDRUN, TINY_RECIPE, TINY_TEXT_RECIPE, Dit, write_class_folders

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run the GPU tests on a CPU that imitates a GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("kernel") and (torch.cuda.is_available() or config.option.rehearse):
            item.add_marker("gpu")
    items.sort(key=lambda item: not {"photos", "books"} & set(item.fixturenames))  # the longest tests start first


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or item.config.option.rehearse):
        (pytest.fail if item.config.option.markexpr == "gpu" else pytest.skip)("PyTorch can use no GPU here")


@pytest.fixture(scope="session", autouse=True)
def _own_site_file(tmp_path_factory):
    """The developer's site file must not reach a test."""
    file = tmp_path_factory.mktemp("site") / "site.yaml"
    # A test that wants more than one of a machine's GPUs says so.
    file.write_text("ranks_per_node: 1" if torch.cuda.is_available() else "")
    os.environ["DIT_SITE"] = str(file)
    from huggingface_hub.constants import HF_HOME

    os.environ["HF_HOME"] = HF_HOME  # downloads stay where they are
    os.environ["XDG_CACHE_HOME"] = str(file.parent / "cache")


@pytest.fixture(scope="session", autouse=True)
def _forked_ranks():
    if not torch.cuda.is_available():  # loading DeepSpeed may start CUDA, which no fork survives
        processes.CONTEXT = forking.CONTEXT


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """The engine collects garbage often, and walking the libraries' objects takes half a second each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def plant(monkeypatch):
    """Applies a function of a MonkeyPatch here, and in every rank that is started afterwards."""
    monkeypatch.setattr(forking, "PLANTED", [])

    def apply(change):
        change(monkeypatch)
        forking.PLANTED.append(change)

    return apply


@pytest.fixture(autouse=True)
def _rehearsal(request):
    if request.config.option.rehearse and request.node.get_closest_marker("gpu"):
        request.getfixturevalue("plant")(imitation.gpu)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture
def dit(capfd):
    return Dit(capfd)


@pytest.fixture(scope="session")
def golden():
    return load_file(FIXTURES / "dit_tiny.safetensors")


@pytest.fixture(scope="session")
def authors_weights(golden):
    return {name.removeprefix("weights."): value for name, value in golden.items() if name.startswith("weights.")}


@pytest.fixture
def golden_model(authors_weights, tmp_path):
    from dit import load

    torch.save(authors_weights, tmp_path / "golden.pt")
    return load(tmp_path / "golden.pt", heads=4)


def _outside_data(variable, content):
    folder = os.environ.get(variable)
    if not folder or not Path(folder).is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{variable} names no folder of {content}")
    return Path(folder)


@pytest.fixture(scope="session")
def photos():
    """Class folders of real ImageNet photographs, which cannot ship with the project."""
    return _outside_data("DIT_TEST_PHOTOS", "ImageNet classes")


@pytest.fixture(scope="session")
def books():
    """JSON Lines of about a million tokens of real prose, which do not ship with the project either."""
    return _outside_data("DIT_TEST_BOOKS", "documents")


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """Token shards of the embedded prose."""
    folder = tmp_path_factory.mktemp("prose")
    Dit().ok("tokenize", "embedded:prose", folder, tokenizer="embedded:prose-bpe")
    return folder


@pytest.fixture(scope="session")
def text_recipe(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipe") / "tiny-text.yaml"
    file.write_text(yaml.safe_dump(TINY_TEXT_RECIPE))
    return file


@pytest.fixture(scope="session")
def trained_text(tmp_path_factory, text_recipe, prose):
    """An undisturbed run of 20 steps under each formulation."""
    runs = {formulation: tmp_path_factory.mktemp(formulation) for formulation in ("langflow", "plaid")}
    for formulation, folder in runs.items():
        Dit().ok("train", text_recipe, data=prose, out=folder, **{"langdit.formulation": formulation})
    return runs


@pytest.fixture(scope="session")
def tiny_vae(tmp_path_factory):
    """The real architecture, narrow and with random weights, for tests that are not about the VAE."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("vae")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(**blocks, block_out_channels=[8] * 4, norm_num_groups=2).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Three classes of ten images."""
    return write_class_folders(tmp_path_factory.mktemp("source"), classes=3, per_class=10)


@pytest.fixture(scope="session")
def latents(tmp_path_factory, source, tiny_vae):
    """Shards of 12, 12 and 6 images."""
    folder = tmp_path_factory.mktemp("latents")
    Dit().ok("encode", source, folder, size=32, vae=tiny_vae, shard_size=12)
    return folder


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipe") / "tiny.yaml"
    file.write_text(yaml.safe_dump(TINY_RECIPE))
    return file


@pytest.fixture(scope="session")
def trained(tmp_path_factory, recipe, latents):
    """An undisturbed run of 20 steps."""
    folder = tmp_path_factory.mktemp("run")
    Dit().ok("train", recipe, data=latents, out=folder)
    return folder


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """torchvision's Inception v3 in the shape of the 2015 network. Its scores are not FID."""
    write_stand_in(file := tmp_path_factory.mktemp("inception") / "stand-in.pth")
    return file


@pytest.fixture(scope="session")
def tiny_teacher(tmp_path_factory):
    torch.manual_seed(0)
    return random_dinov2(tmp_path_factory.mktemp("teacher"), width=16, depth=1)


@pytest.fixture(scope="session")
def with_crops(tmp_path_factory, source, tiny_vae):
    folder = tmp_path_factory.mktemp("with-crops")
    Dit().ok("encode", source, folder, "--no-compile", size=32, vae=tiny_vae, shard_size=12, crops=True)
    return folder


@pytest.fixture(scope="session")
def speedrun_recipe(tmp_path_factory, tiny_teacher):
    """Every idea of the speedrun, with a dense finish. One aligned block is dense, and one sparse."""
    train = {"teacher": tiny_teacher, "alignment_depths": [1, 2], "projector_width": 24, "posthoc_ema": True}
    train |= {"routing_share": 0.75, "routing_until": 16, "clip_norm": 1}
    own = {"model": SPEEDRUN | {"patch": 1, "time_shift": 1.5, "path_drop": 0.3}, "train": train}
    file = tmp_path_factory.mktemp("recipe") / "speedrun.yaml"
    file.write_text(yaml.safe_dump(merge(TINY_RECIPE, own)))
    return file


@pytest.fixture(scope="session")
def speedrun(tmp_path_factory, speedrun_recipe, with_crops):
    """An undisturbed run of 20 steps."""
    Dit().ok("train", speedrun_recipe, data=with_crops, out=(folder := tmp_path_factory.mktemp("speedrun")))
    return folder


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """One random block over four patches, for tests that are not about the score."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("dinov2")
    shape = {"hidden_size": 384, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 1}
    Dinov2Model(Dinov2Config(**shape, patch_size=75)).save_pretrained(folder)
    return folder
