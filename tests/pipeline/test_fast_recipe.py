"""Flow matching, routing, fp8 and fine-tuning through the commands."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import dit as package
from dit.models import counting
from dit.models.vae import VAE
from dit.objectives.flow.samplers import Heun
from dit.objectives.guidance import Guidance
from dit.randomness import RowRandom
from pipeline.settings.base import merge
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site
from pipeline.sweeps.sweep import Sweep
from tests.support import (
    FAST,
    FIXTURES,
    TINY_RECIPE,
    Dit,
    assert_same_state,
    joined,
    losses,
    metrics,
    read_json,
    read_shards,
    relative_error,
    sample_with,
    write_class_folders,
)

TRAIN = {
    "times": "logit-normal",
    "direction_loss": True,
    "routing_share": 0.5,
    "routing_blocks": [0, 1],
    "routing_until": 12,
}
BARELY = {"steps": 1, "learning_rate": 1e-12}


@pytest.fixture(scope="module")
def fast_recipe(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipe") / "fast.yaml"
    file.write_text(yaml.safe_dump(merge(TINY_RECIPE, {"model": FAST, "train": TRAIN})))
    return file


@pytest.fixture(scope="module")
def fast_run(tmp_path_factory, fast_recipe, latents):
    Dit().ok("train", fast_recipe, data=latents, out=(folder := tmp_path_factory.mktemp("fast")))
    return folder


def test_resume_is_exact_before_at_and_after_the_end_of_routing_which_may_move_until_then(
    dit, fast_recipe, latents, fast_run
):
    dit.ok("train", fast_recipe, data=latents, out="run", steps=7, routing_until=100)
    for steps in (12, 15, 20):
        dit.ok("train", fast_recipe, data=latents, out="run", steps=steps)
    assert_same_state("run", fast_run, 20)
    assert "routing_until is 12 there" in dit.refuses(
        "train", fast_recipe, data=latents, out="run", steps=30, routing_until=25
    )
    dit.ok("train", fast_recipe, data=latents, out="longer", steps=13, routing_until=13)
    assert losses("longer")[:12] == losses(fast_run)[:12]
    assert losses("longer")[12] != losses(fast_run)[12]


def test_utilisation_counts_only_the_tokens_that_a_routed_step_computes(fast_run):
    routed, dense = (row["utilisation"] / row["images_per_second"] for row in metrics(fast_run)[11:13])
    config, block = package.load(fast_run).config, lambda n: n * 12 * 36**2 + 2 * n * n * 36
    assert routed / dense == pytest.approx(1 - (block(4) - block(2)) / 1e9 / counting.gflops(config))


def test_the_command_samples_a_flow_as_the_library_does(dit, fast_run, trained, tiny_vae):
    flags = ("--count=3", "--steps=4", "--precision=fp32", "--guidance=2", "--labels=balanced")
    dit.ok("sample", fast_run, "out", *flags, "--guidance-interval", 0.3, 1, sampler="heun")
    x = RowRandom.of(torch.arange(3), "sample", 0).normal("start", (4, 4, 4))
    latents = sample_with(Heun, package.load(fast_run), 4, x, torch.arange(3), Guidance(2, 3, 3, (0.3, 1)))
    expected = VAE(str(tiny_vae), 0.18215, torch.device("cpu")).decode(latents.detach()).result()
    assert np.abs(np.stack([each["png"] for each in read_shards("out")]).astype(int) - expected.numpy()).max() <= 1
    assert "guidance_interval is [0.3, 1.0] there" in dit.refuses("sample", fast_run, "out", *flags, sampler="heun")
    assert "sampler: euler" in dit.ok("sample", fast_run, "other", dry_run=True).out
    assert "euler or heun" in dit.refuses("sample", fast_run, "other", protocol="dit-guided")
    assert "ddpm or ddim" in dit.refuses("sample", trained, "other", sampler="heun")
    assert "rising" in dit.refuses("sample", fast_run, "other", "--guidance-interval", 0.8, 0.2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--direction-loss"], "is for the objective `flow`"),
        (["--routing-share=0.5"], "below the depth, 2"),
        (["--routing-share=0.01", "--routing-blocks", 0, 1], "keeps 4 of 4 tokens"),
        (["--model.rotary", "--model.conditioning=adaln"], "needs adaln-zero"),
        (["--precision=fp8"], "multiple of 16"),
    ],
)
def test_settings_that_cannot_work_are_refused(dit, recipe, latents, flags, cause):
    assert cause in dit.refuses("train", recipe, *flags, data=latents, out="run")


def test_a_run_from_before_these_settings_does_not_take_them_on(dit):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    assert 'objective is "ddpm" there' in dit.refuses(
        "train", "recipe.yaml", "--model.objective=flow", data="latents", out="run", steps=4
    )


def test_the_ladder_climbs_from_the_papers_recipe_to_the_fast_one():
    sweep = Sweep.read(Path(__file__).parents[2] / "sweeps/recipes.yaml", Site(), {}, None, None)
    free = {"steps", "score_every", "snapshot_every", "checkpoint_every"}
    for member, name in ((sweep.members[0], "dit-xl2-256"), (sweep.members[-1], "fast-b2-256")):
        recipe = resolve(Site(), name, {"model": {"name": "B/2"}})
        assert member.model == recipe.model.config(256, 1000)
        assert member.trial.recipe.train.model_dump(exclude=free) == recipe.train.model_dump(exclude=free)
    assert sweep.members[-1].training_gflops < 0.8 * sweep.members[-2].training_gflops


def test_the_report_plots_both_objectives_against_gpu_hours(dit, trained, fast_run, source):
    for name, run in (("ddpm", trained), ("flow", fast_run)):
        shutil.copytree(run, f"out/{name}/run")
        for step in (10, 20):
            dit.ok(
                "sample",
                f"out/{name}/run",
                samples := f"out/{name}/samples/step-{step:08d}",
                step=step,
                count=2,
                steps=2,
                guidance=1,
                guided_channels=3 + (name == "flow"),
            )
            dit.ok("fid", samples, source, features="dinov2-small", reference_count=2)
    dit.ok("report", "out")
    page = Path("out/report.html").read_text()
    rows = list(csv.DictReader(Path("out/report.csv").read_text("utf-8-sig").splitlines()))
    assert "GPU-hours" in page
    assert "2 DDPM or Euler steps" in page
    assert len(rows) == 4
    for row in rows:
        seconds = sum(
            8 / logged["images_per_second"] for logged in metrics(f"out/{row['run']}/run")[: int(row["step"])]
        )
        assert float(row["gpu_hours"]) == pytest.approx(seconds / 3600)


def test_fp8_follows_bf16_resumes_exactly_and_is_named_with_the_score(dit, recipe, latents, source):
    wide = ("train", recipe, "--model.width=48", "--data", latents)
    for out, precision, steps in (("bf16", "bf16", 10), ("fp8", "fp8", 10), ("run", "fp8", 4), ("run", "fp8", 10)):
        dit.ok(*wide, out=out, precision=precision, steps=steps)
    assert 0 < relative_error(losses("fp8"), losses("bf16")) < 0.01
    assert_same_state("run", "fp8", 10)
    dit.ok(*wide, out="run", precision="bf16", steps=11)
    dit.ok("sample", "run", "samples", count=2, steps=2, precision="fp8")
    table = dit.ok("fid", "samples", source, features="dinov2-small", reference_count=2).out
    assert "trained in fp8" in table
    assert "seed 0, fp8" in table


def test_fine_tuning_starts_from_the_ema_and_outlives_its_origin(dit, recipe, latents, trained):
    shutil.copytree(trained, "origin")
    assert "new class table" not in dit.ok("train", recipe, data=latents, out="run", init_from="origin", **BARELY).err
    assert relative_error(joined(package.load("run").state_dict()), joined(package.load(trained).state_dict())) < 1e-6
    shutil.rmtree("run")
    assert "Starting from" in dit.ok("train", recipe, data=latents, out="run", init_from="origin", **BARELY).err
    shutil.rmtree("origin")
    dit.ok("train", recipe, data=latents, out="run", init_from="origin", **BARELY | {"steps": 2})
    more = BARELY | {"steps": 3}
    assert "--init-from origin again" in dit.refuses("train", recipe, data=latents, out="run", **more)
    dit.ok("train", recipe, data=latents, out="run", init_from=trained, **more)  # the same weights, elsewhere
    assert "depth is 2 there and 3 here" in dit.refuses(
        "train", recipe, "--model.depth=3", data=latents, out="new", init_from=trained
    )


def test_fine_tuning_takes_other_classes_and_a_larger_size(
    dit, recipe, trained, tiny_vae, authors_weights, golden_model
):
    write_class_folders(Path("images"), 3, 3).joinpath("class0").rename("images/birds")
    dit.ok("encode", "images", "large", size=64, vae=tiny_vae)
    torch.save(authors_weights, "authors.pt")
    their_shape = [
        f"--model.{name}={getattr(golden_model.config, name)}" for name in ("depth", "width", "heads", "patch")
    ]
    for out, origin, before, flags in (
        ("a", trained, package.load(trained), []),
        ("b", "authors.pt", golden_model, their_shape),
    ):
        assert (
            "new class table"
            in dit.ok("train", recipe, *flags, data="large", size=64, out=out, init_from=origin, **BARELY).err
        )
        old, new = before.state_dict(), package.load(out).state_dict()
        old_table, table = old.pop("class_embedding.weight"), new.pop("class_embedding.weight")
        assert relative_error(joined(new), joined(old)) < 1e-6
        assert relative_error(table[-1], old_table[-1]) < 1e-6
        assert (table[:-1] - table[-1]).std().item() == pytest.approx(0.02, rel=0.3)


def test_text_is_fine_tuned_too_but_not_from_images(dit, text_recipe, prose, trained_text, trained):
    origin = trained_text["langflow"]
    dit.ok("train", text_recipe, "--langdit.length=20", data=prose, out="run", init_from=origin, **BARELY)
    assert relative_error(joined(package.load("run").state_dict()), joined(package.load(origin).state_dict())) < 1e-6
    assert read_json("run/settings.json")["settings"]["initial_weights"]
    assert "not both" in dit.refuses("train", text_recipe, data=prose, out="other", init_from=trained)
