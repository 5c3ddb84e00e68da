import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import dit as package
from dit.errors import WeightsError
from dit.models.vae import VAE
from dit.objectives.base import Request
from dit.objectives.flow.samplers import Euler
from dit.objectives.guidance import Guidance, without_middle
from dit.objectives.teaching.class_token import denoiser_of, latents_in
from dit.weights.native import METADATA_KEY, Description
from tests.support import FAST, FIXTURES, joined, random_model, read_json, read_shards, relative_error

WITHOUT_US = """
import sys, torch
sys.modules.update(dict.fromkeys(["dit", "infra", "pipeline"]))
from diffusers import DiffusionPipeline
for folder in ("golden", "ours"):
    pipe = DiffusionPipeline.from_pretrained(folder, trust_remote_code=True)
    torch.save(pipe.transformer(*torch.load(f"{folder}.in")).sample, f"{folder}.out")
assert pipe(class_labels=[0, 2], num_inference_steps=2).images[1].size == (32, 32)
try:
    DiffusionPipeline.from_pretrained("ours")
except ValueError as error:
    assert "trust_remote_code" in str(error)
else:
    sys.exit("without its code it must not load as diffusers' own, slightly different, model")
"""


@pytest.fixture
def exported(dit, trained):
    dit.ok("export", trained, "ours", format="diffusers")
    return Path("ours")


@pytest.mark.slow
def test_diffusers_alone_loads_an_export_and_gives_the_authors_outputs_and_ours(
    dit, exported, trained, golden, golden_model, monkeypatch
):
    dit.ok("export", "golden.pt", "golden", heads=4)
    ours = (torch.randn(3, 4, 4, 4), torch.tensor([0, 500, 999]), torch.tensor([0, 2, 3]))
    torch.save(tuple(golden[f"forward.{name}"] for name in "xty"), "golden.in")
    torch.save((*ours[:2], torch.tensor([0, 2, 1000])), "ours.in")  # DiTPipeline's name for the null class
    monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").absolute()))
    subprocess.run([sys.executable, "-c", WITHOUT_US], check=True)
    assert relative_error(torch.load("golden.out"), golden["forward.out"]) < 1e-5
    assert relative_error(torch.load("ours.out"), package.load(trained)(*ours)) < 1e-5
    assert "already complete" in dit.ok("export", trained, exported).err
    assert "other settings" in dit.refuses("export", trained, exported, step=15)


def test_the_diffusers_form_loads_and_samples_as_the_run_does(dit, exported, trained):
    expected = joined(package.load(trained).state_dict())
    assert torch.equal(joined(package.load(exported).state_dict()), expected)
    for model, out in ((trained, "a"), (exported, "b")):
        dit.ok("sample", model, out, count=2, steps=2)
    assert all((a["png"] == b["png"]).all() for a, b in zip(read_shards("a"), read_shards("b"), strict=True))
    file = exported / "transformer/diffusion_pytorch_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()
    assert torch.equal(joined(package.load(exported / "transformer").state_dict()), expected)


FLOW_WITHOUT_US = """
import sys, torch
sys.modules.update(dict.fromkeys(["dit", "infra", "pipeline"]))
from diffusers import DiffusionPipeline
pipe = DiffusionPipeline.from_pretrained("flow", trust_remote_code=True)
options = {"guidance_scale": 5, "guidance_interval": (0.3, 1), "num_inference_steps": 4, "output_type": "np"}
torch.save(torch.from_numpy(pipe([0, 2], path_drop=True, generator=torch.manual_seed(0), **options).images), "out")
assert pipe.to(torch.bfloat16)([1], num_inference_steps=2).images[0].size == (32, 32)
"""


@pytest.mark.slow
def test_diffusers_alone_samples_an_exported_flow_as_we_do(dit, speedrun, tiny_vae, monkeypatch):
    dit.ok("export", speedrun, "flow", ema_width=0.15)
    monkeypatch.setenv("HF_MODULES_CACHE", str(Path("modules").absolute()))
    subprocess.run([sys.executable, "-c", FLOW_WITHOUT_US], check=True)
    model, generator = package.load(speedrun, ema_width=0.15).requires_grad_(False), torch.manual_seed(0)
    noise = torch.cat([torch.randn(2, size, generator=generator) for size in (64, 16)], dim=1)[..., None, None]
    guidance = Guidance(5, 80, 3, (0.3, 1), without_middle(denoiser_of(model), 3))
    state = Euler()(denoiser_of(model), noise, Request(4, None, torch.tensor([0, 2]), guidance, time_shift=1.5))
    expected = VAE(str(tiny_vae), 0.18215, torch.device("cpu")).decode(latents_in(state, model.config)).result()
    assert (255 * torch.load("out") - expected).abs().max() <= 1


def test_an_exported_flow_moves_with_its_vae_and_samples_as_the_run_does(dit, speedrun):
    dit.ok("export", speedrun, "flow")
    Path("flow").rename("moved")
    for model, out in ((speedrun, "a"), ("moved", "b")):
        dit.ok("sample", model, out, count=2, steps=2)
    assert all((a["png"] == b["png"]).all() for a, b in zip(read_shards("a"), read_shards("b"), strict=True))
    assert read_json("b/manifest.json")["settings"]["decoder"] == str(Path("moved/vae").resolve())


def test_fine_tuning_an_export_does_not_take_its_copy_of_the_vae_for_another(dit, exported, recipe, latents):
    said = dit.ok("train", recipe, data=latents, out="run", init_from=exported, dry_run=True).err
    assert ("Starting from" in said, "latents of" in said) == (True, False)


def test_an_export_remembers_what_was_never_trained(dit, recipe, latents):
    dit.ok("train", recipe, data=latents, out="run", steps=1, label_dropout=0)
    dit.ok("export", "run", "exported")
    assert "null class" in dit.refuses("sample", "exported", "out", guidance=2)


def test_weights_trained_in_diffusers_are_refused():
    from diffusers import DiTTransformer2DModel

    DiTTransformer2DModel(2, 8, out_channels=8, num_layers=2, sample_size=4).save_pretrained("theirs")
    with pytest.raises(WeightsError, match="embeddings of its own"):
        package.load("theirs")


def test_a_hub_name_is_found_in_the_cache_and_a_mistyped_path_is_not_sent_there(dit, exported, trained, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("flow").mkdir()
    shutil.copy(FIXTURES / "langflow_tiny.safetensors", "flow/model.safetensors")
    Path("flow/config.json").write_text("{}")
    for name, folder in (("dit", exported), ("flow", "flow")):
        shutil.copytree(folder, f"hub/models--someone--{name}/snapshots/{'0' * 40}")
        (refs := Path(f"hub/models--someone--{name}/refs")).mkdir()
        (refs / "main").write_text("0" * 40)
        assert torch.equal(*(joined(package.load(each).state_dict()) for each in (f"someone/{name}", folder)))
    dit.ok("sample", "someone/dit", "out", count=1, steps=2)
    assert "Hugging Face Hub" in dit.refuses("sample", "someone/else", "other")
    assert "Hub" not in dit.refuses("sample", "out/typo", "other")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (FAST | {"objective": "ddpm"}, "swiglu, rms_norm, qk_norm, rotary"),
        ({"conditioning": "adaln"}, "adaln conditioning"),
        ({"classes": 1001}, "over 1000 classes"),
    ],
)
def test_what_diffusers_cannot_express_is_refused_with_the_reason(dit, changes, reason):
    model = random_model(**changes)
    save_file(
        model.state_dict(),
        "w.safetensors",
        {METADATA_KEY: Description(model=model.config, kind="ema").model_dump_json()},
    )
    assert reason in dit.refuses("export", "w.safetensors", "out")
    assert not Path("out").exists()


def test_the_exported_schedule_is_the_one_that_was_trained_on(exported):
    from diffusers import DDIMScheduler

    from dit.objectives.ddpm.chain import Chain

    scheduler = DDIMScheduler.from_config(json.loads((exported / "scheduler/scheduler_config.json").read_text()))
    assert relative_error(scheduler.alphas_cumprod.sqrt(), Chain().signal.flatten()) < 1e-5
    assert not scheduler.config.clip_sample
