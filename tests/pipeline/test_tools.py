"""`dit fetch`, `dit doctor`, Weights & Biases and the cache of compiled code."""

import json
import shutil
from pathlib import Path

import yaml

from tests.support import losses


def site(monkeypatch, **settings):
    Path("site.yaml").write_text(yaml.safe_dump(settings))
    monkeypatch.setenv("DIT_SITE", "site.yaml")


def test_fetch_lists_all_that_a_recipe_or_sweep_needs(dit):
    assert dit.ok("fetch", "langdit-owt", dry_run=True).err.splitlines() == [
        "tokenizer Qwen/Qwen3-0.6B-Base",
        "scorer openai-community/gpt2-large",
    ]
    listed = dit.ok("fetch", Path(__file__).parents[2] / "sweeps/guidance.yaml", dry_run=True).err
    assert all(each in listed for each in ("VAE stabilityai/sd-vae-ft-ema", "decoder mse", "features inception"))


def test_what_was_fetched_is_found_offline_and_what_was_not_is_named(dit, monkeypatch):
    dit.ok("fetch", "quickstart")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "FAILED" not in dit.ok("doctor", "quickstart", dry_run=True).out
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    assert "Run `dit fetch quickstart`" in dit.exits(2, "doctor", "quickstart", dry_run=True).out
    error = dit.refuses("fetch", "quickstart")
    assert "sd-vae-ft-ema" in error
    assert "dinov2-small" in error
    assert "missing.pt does not exist" in dit.refuses("fetch", "quickstart", "--train.init-from=missing.pt")
    assert "x.pt does not exist" in dit.exits(2, "doctor", "quickstart", "--train.init-from=x.pt", "--dry-run").out
    assert "dit fetch" in dit.refuses("run", "quickstart", out="out")
    assert not Path("out").exists()


def test_the_vae_of_shards_from_elsewhere_is_fetched_before_training(dit, recipe, source, tiny_vae):
    dit.ok("encode", source, "latents", size=32, vae=shutil.copytree(tiny_vae, Path("vae").absolute()))
    shutil.rmtree("vae")
    scored = {"score_every": 20, "fid.features": "dinov2-small"}
    assert "vae does not exist here" in dit.refuses("train", recipe, data="latents", out="run", **scored)
    assert not Path("run").exists()


def test_the_doctor_runs_a_collective_and_names_each_failure_with_its_fix(dit, monkeypatch):
    Path("file").touch()
    site(monkeypatch, imagenet="unmounted", data="file/data", scratch="$$NO_SUCH_VARIABLE/x")
    lines = dit.exits(2, "doctor", ranks_per_node=2).out.splitlines()
    failed = [line for line in lines if line.startswith("FAILED")]
    assert [any(word in line for line in failed) for word in ("unmounted", "file/data", "NO_SUCH_VARIABLE")] == [
        True
    ] * len(failed)
    assert "2 ranks agree" in lines[-1]
    assert sum("TFLOP/s" in line for line in lines) == 2
    assert not list(Path("runs").iterdir())
    site(monkeypatch, launcher="slurm")
    monkeypatch.setenv("PATH", "")
    assert "FAILED  launcher slurm" in dit.exits(2, "doctor").out


def test_wandb_gets_every_row_under_one_id_across_a_restart(dit, recipe, latents, trained, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": "c",
        "CACHE_DIR": "c",
        "DATA_DIR": "c",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for steps in (3, 5):
        dit.ok("train", recipe, data=latents, out="run", steps=steps, wandb="project")
    wandb.teardown()
    files, rows = sorted(Path("run/wandb").glob("offline-run-*/*.wandb")), []
    for file in files:
        content, at = file.read_bytes(), 7  # LevelDB's log: each record has a checksum, a length and a type
        assert len(content) < 2**15  # so that no record is split between blocks
        while at < len(content):
            length = int.from_bytes(content[at + 4 : at + 6], "little")
            record, at = Record.FromString(content[at + 7 :][:length]), at + 7 + length
            rows += [
                {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            ] * record.HasField("history")
    assert len({file.name for file in files}) == 1
    assert [(row["step"], row["loss"]) for row in rows] == list(enumerate(losses(trained)[:5], start=1))
    monkeypatch.setattr("infra.telemetry.wandb.find_spec", lambda _: None)
    assert "pip install wandb" in dit.refuses("train", recipe, data=latents, out="other", wandb="project")


def test_a_new_node_takes_the_compiled_code_of_the_last(tmp_path):
    import torch
    from torch._dynamo.utils import counters
    from torch._inductor.utils import fresh_cache

    from infra.compiled import CompiledCode
    from infra.launch.rank import Rank

    def hits_on_a_new_node():
        torch.compiler.reset()
        counters.clear()
        with fresh_cache():
            code = CompiledCode(tmp_path / "kept", "work", Rank(), enabled=True)
            assert torch.compile(lambda x: x @ x)(torch.eye(8) * 2).trace() == 32
            code.keep()
        return counters["inductor"]["fxgraph_cache_hit"]

    assert (hits_on_a_new_node(), hits_on_a_new_node()) == (0, 1)
    (file,) = (tmp_path / "kept").iterdir()
    assert file.parent.stat().st_mode & 0o077 == 0
    file.write_bytes(file.read_bytes()[:100])
    assert hits_on_a_new_node() == 0
