"""diffusers' other autoencoders, built from their configs, from pixels to shards and from a run back to pixels."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dit as package
from dit.execution import Execution
from dit.models.vae import VAE
from dit.objectives.base import Request
from dit.objectives.flow.samplers import Euler
from dit.randomness import RowRandom
from dit.weights.exported.flow_dit import FlowDiT
from dit.weights.exported.flow_pipeline import FlowDiTPipeline
from dit.weights.latent_spaces import latent_space
from tests.support import picture, read_json, read_shards, relative_error, write_class_folders


def kl_shape(stages, coarsest=""):
    return {
        "down_block_types": [*["DownEncoderBlock2D"] * (stages - 1), f"{coarsest}DownEncoderBlock2D"],
        "up_block_types": [f"{coarsest}UpDecoderBlock2D", *["UpDecoderBlock2D"] * (stages - 1)],
        "block_out_channels": [8] * stages,
        "norm_num_groups": 2,
    }


def by_channel():
    """It has the shape of the two f16 VAEs."""
    from diffusers import AutoencoderKL

    mean, std = torch.randn(32, 1, 1), 0.5 + torch.rand(32, 1, 1)
    statistics = {"latents_mean": mean.flatten().tolist(), "latents_std": std.flatten().tolist()}
    vae = AutoencoderKL(**kl_shape(5, "Attn"), latent_channels=32, **statistics)
    return vae, lambda z: (z - mean) / std, lambda z: z * std + mean


def shifted():
    """It is like FLUX.1's and SD3's, but with another activation."""
    from diffusers import AutoencoderKL

    bare = {"use_quant_conv": False, "use_post_quant_conv": False, "act_fn": "gelu"}
    vae = AutoencoderKL(**kl_shape(4), latent_channels=16, scaling_factor=1.5, shift_factor=0.4, **bare)
    return vae, lambda z: (z - 0.4) * 1.5, lambda z: z / 1.5 + 0.4


def flux_2():
    from diffusers import AutoencoderKLFlux2, Flux2Pipeline

    vae = AutoencoderKLFlux2(**kl_shape(4), latent_channels=8)
    mean, std = (
        vae.bn.running_mean.normal_().view(-1, 1, 1),
        (vae.bn.running_var.uniform_(1e-4, 2).view(-1, 1, 1) + 1e-4).sqrt(),
    )
    fold, unfold = Flux2Pipeline._patchify_latents, Flux2Pipeline._unpatchify_latents
    return vae, lambda z: (fold(z) - mean) / std, lambda z: unfold(z * std + mean)


def dc_ae():
    from diffusers import AutoencoderDC

    half = {"block_out_channels": [8] * 6, "layers_per_block": [1] * 6, "qkv_multiscales": [()] * 5 + [(5,)]}
    half["block_types"] = ["ResBlock"] * 5 + ["EfficientViTBlock"]
    shape = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in half.items()}
    vae = AutoencoderDC(**shape, latent_channels=8, attention_head_dim=4, scaling_factor=0.4)
    return vae, lambda z: z * 0.4, lambda z: z / 0.4


KINDS = [(by_channel, (32, 4, 4)), (shifted, (16, 8, 8)), (flux_2, (32, 4, 4)), (dc_ae, (8, 2, 2))]
FLOW = ("--model.objective=flow", "--model.patch=1", "--size=64", "--steps=2", "--data=latents", "--out=run")


@pytest.mark.parametrize(("make", "shape"), KINDS)
@torch.no_grad()
def test_latents_and_samples_equal_diffusers(dit, recipe, make, shape):
    vae, normalise, restore = make()
    vae.eval().save_pretrained("pipeline/vae")
    write_class_folders(Path("images"), classes=3, per_class=1, size=(64, 64))
    said = dit.ok("encode", "images", "latents", size=64, vae="pipeline", precision="fp32", crops=True)
    examples = read_shards("latents")
    moments, pixels = (
        torch.from_numpy(np.stack([each[name] for each in examples])) for name in ("moments.npy", "crop.npy")
    )
    assert moments.shape == (3, 2, 2, *shape)
    assert f"root mean square of {moments.float().square().sum(2).mean().sqrt():.2f}." in said.err
    for view, x in enumerate((pixels, pixels.flip(2))):
        output = vae.encode(x.permute(0, 3, 1, 2) / 127.5 - 1)
        mean, std = (output.latent, 0) if make is dc_ae else (output.latent_dist.mean, output.latent_dist.std)
        assert relative_error(moments[:, view, 0], normalise(mean)) < 1e-3
        assert relative_error(moments[:, view].float().sum(1), normalise(mean + std)) < 1e-3

    with torch.enable_grad():
        dit.ok("train", recipe, *FLOW)
    dit.ok("sample", "run", "samples", count=3, steps=2, precision="fp32", labels="balanced")
    noise = RowRandom.of(torch.arange(3), "sample", 0).normal("start", shape)
    latents = Euler()(package.load("run"), noise, Request(2, None, torch.arange(3)))
    expected = (127.5 * vae.decode(restore(latents)).sample + 128).clamp(0, 255).permute(0, 2, 3, 1).numpy()
    assert np.abs(np.stack([each["png"] for each in read_shards("samples")]) - expected).max() <= 1.01

    dit.ok("export", "run", "exported")
    transformer = FlowDiT.from_pretrained("exported/transformer", low_cpu_mem_usage=False)
    decoded = FlowDiTPipeline(transformer, vae)._decode(latents)
    assert relative_error(decoded, vae.decode(restore(latents)).sample) < 1e-4
    assert read_json("exported/model_index.json")["vae"] == ["diffusers", type(vae).__name__]


@pytest.mark.parametrize("make", [by_channel, shifted, flux_2])
def test_mixed_precision_stays_near_float32(make):
    make()[0].save_pretrained("vae")
    exact, mixed = (VAE("vae", 1.0, torch.device("cpu"), Execution(precision=x)) for x in ("fp32", "bf16"))
    pixels = torch.from_numpy(np.array(picture(0, (64, 64))))[None]
    assert relative_error(mixed.encode(pixels).result(), moments := exact.encode(pixels).result()) < 0.02
    assert relative_error(mixed.decode(moments[:, 0]).result(), exact.decode(moments[:, 0]).result()) < 0.02


def test_the_time_shift_follows_from_the_shape_but_not_for_stable_diffusions(dit, recipe, tiny_vae):
    write_class_folders(Path("images"), classes=3, per_class=1)
    by_channel()[0].save_pretrained("vae")
    for vae, size, shift in (("vae", 256, 2**0.5), (tiny_vae, 320, 1.0)):
        plan = dit.ok(
            "run", recipe, *FLOW[:2], source="images", dry_run=True, **{"encode.vae": vae, "encode.size": size}
        )
        assert f"time_shift: {shift}" in plan.out


def test_what_does_not_fit_is_refused(dit, recipe, latents, trained, source):
    by_channel()[0].save_pretrained("vae")
    assert "multiple of" in dit.refuses("encode", source, "out", size=40, vae="vae")
    Path("other.yaml").write_text(f"base: {recipe}\nencode: {{vae: vae}}")
    assert "32 channels at a stride of 16" in dit.refuses("train", "other.yaml", data=latents, out="run")
    assert "decodes 32 channels, not 4" in dit.refuses("sample", trained, "samples", decoder="vae", count=1, steps=2)
    by_channel()[0].save_pretrained("twin")
    dit.ok("encode", source, "twins", size=32, vae="twin")
    assert "encoded by another" in dit.refuses("train", "other.yaml", data="twins", out="run")
    assert "as 32 x 2 x 2 latents of" in dit.ok("train", recipe, data="twins", out="run", dry_run=True).err
    config = read_json("vae/config.json")
    for change, cause in (({"_class_name": "VQModel"}, "diffusers' VQModel"), ({"latents_std": [1]}, "1 of its 32")):
        Path("vae/config.json").write_text(json.dumps(config | change))
        assert cause in dit.refuses("encode", source, "out", size=32, vae="vae")


def test_shards_that_were_only_scaled_are_mended_in_the_same_way(dit, source, tiny_vae):
    """Format 2 ignored a VAE's `shift_factor`."""
    shutil.copytree(tiny_vae, "vae")
    dit.ok("encode", source, "before", size=32, vae="vae", shard_size=12)
    Path("vae/config.json").write_text(json.dumps(read_json("vae/config.json") | {"shift_factor": 1.0}))
    assert latent_space(Path("vae")).shift == 1
    shutil.copytree("before", "out")
    for file in map(Path, ("out/settings.json", "out/manifest.json")):
        stored = read_json(file) | {"format_version": 2}
        stored["settings"] = {name: x for name, x in stored["settings"].items() if name not in ("shift", "inputs")}
        file.write_text(json.dumps(stored))
    Path("out/shard-00001.tar").unlink()
    dit.ok("encode", source, "out", size=32, vae="vae", shard_size=12)
    assert Path("out/shard-00001.tar").read_bytes() == Path("before/shard-00001.tar").read_bytes()
