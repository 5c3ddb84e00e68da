import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import dit
from dit.errors import WeightsError
from tests.support import checkpoint, flip_byte, joined


def test_the_authors_trainer_file_gives_ema_by_default(authors_weights, golden_model):
    raw = {name: value + 1 for name, value in authors_weights.items()}
    torch.save({"model": raw, "ema": authors_weights, "opt": {"state": {}}, "args": argparse.Namespace(a=1)}, "t.pt")
    save_file(authors_weights, "bare.safetensors")
    expected = joined(golden_model.state_dict())
    assert torch.equal(joined(dit.load("t.pt", heads=4).state_dict()), expected)
    assert torch.equal(joined(dit.load("t.pt", heads=4, ema=False).state_dict()), expected + 1)
    assert torch.equal(joined(dit.load("bare.safetensors", heads=4).state_dict()), expected)


def test_heads_follow_from_a_paper_width_and_are_otherwise_asked_for(authors_weights):
    torch.save(authors_weights, "narrow.pt")
    with pytest.raises(WeightsError, match="number of heads"):
        dit.load("narrow.pt")

    def widen(name, shape):
        if name.startswith("final_layer.linear"):
            return (32, 384)[: len(shape)]
        return tuple(12 * side if side in (32, 64, 96, 128, 192) else side for side in shape)

    torch.save({name: torch.zeros(widen(name, w.shape)).half() for name, w in authors_weights.items()}, "small.pt")
    model = dit.load("small.pt")
    assert (model.config.width, model.config.heads, model.config.classes, model.config.image_size) == (384, 6, 10, 64)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


class _RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_files_that_are_not_weights_are_refused_and_never_run(tmp_path):
    torch.save({"ema": _RunsCode()}, "code.pt")
    torch.save({"conv.weight": torch.zeros(3)}, "other.pt")
    (tmp_path / "text.pt").write_text("hello")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "other.pt").read_bytes()[:200])
    (tmp_path / "cut.safetensors").write_bytes(b"\x10")
    for name in ("code.pt", "other.pt", "text.pt", "cut.pt", "cut.safetensors", "absent.pt"):
        with pytest.raises(WeightsError, match=name):
            dit.load(name)
    assert not (tmp_path / "ran").exists()


def test_a_run_loads_its_newest_ema_in_float32_and_eval_mode(trained, tmp_path):
    model = dit.load(trained)
    assert not model.training
    assert torch.equal(joined(model.state_dict()), checkpoint(trained, 20)["ema"])
    assert torch.equal(joined(dit.load(trained, step=15, ema=False).state_dict()), checkpoint(trained, 15)["raw"])
    shutil.copy(trained / "checkpoints/step-00000020/ema.safetensors", "copied.safetensors")
    assert dit.load("copied.safetensors").config == model.config
    with pytest.raises(WeightsError, match="only the EMA"):
        dit.load(trained, step=5, ema=False)
    with pytest.raises(WeightsError, match="It has 5, 10, 15, 20"):
        dit.load(trained, step=7)

    shutil.copytree(trained, "damaged")
    flip_byte("damaged/checkpoints/step-00000020/ema.safetensors", -1)
    with pytest.raises(WeightsError, match="checksum"):
        dit.load("damaged")


def test_loading_needs_no_deepspeed(trained):
    program = "import sys, dit; dit.load(sys.argv[1]); assert 'deepspeed' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, trained], check=True)


def test_a_timeout_of_decades_as_mirrors_advise_does_not_overflow(monkeypatch):
    import selectors

    import huggingface_hub
    from huggingface_hub.errors import LocalEntryNotFoundError

    from dit.weights.hub import local_weights

    def download(name, file, local_files_only=False):
        if local_files_only:
            raise LocalEntryNotFoundError("not cached")
        with selectors.DefaultSelector() as selector, os.fdopen(os.pipe()[1], "wb") as writable:
            selector.register(writable, selectors.EVENT_WRITE)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)  # as its client waits for a connection
        return file

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert local_weights(Path("owner/name")).suffix == ".safetensors"
