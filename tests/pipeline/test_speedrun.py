"""The teacher, SPRINT, the guides and the post-hoc EMA through the commands."""

import contextlib
import csv
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import dit as package
from benchmarks.inputs import random_dinov2
from dit.execution import Execution
from dit.models import counting
from dit.models.vae import VAE
from dit.randomness import RowRandom
from dit.training import blank_batch, training_loss
from dit.weights.native import checkpoints
from infra.launch.rank import Rank
from pipeline.planning.costs import Cost
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site
from pipeline.sweeps.sweep import Sweep
from pipeline.tasks import task_of
from tests.support import (
    assert_same_state,
    checkpoint,
    flip_byte,
    joined,
    metrics,
    read_shards,
    relative_error,
    started,
    write_sweep,
)
from tests.waiting import wait_for

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")


def pixels_of(folder):
    return np.stack([each["png"] for each in read_shards(folder)]).astype(int)


def test_shards_hold_the_crops_beside_the_same_latents(with_crops, latents, source):
    for own, plain in zip(read_shards(with_crops), read_shards(latents), strict=True):
        assert np.array_equal(own["moments.npy"], plain["moments.npy"])
        (file,) = source.glob(f"*/{own['__key__']}.png")
        expected = Image.open(file).resize((38, 32), Image.Resampling.BICUBIC).crop((3, 0, 35, 32))
        assert np.array_equal(own["crop.npy"], expected)


def test_a_flipped_latent_gets_flipped_pixels(speedrun_recipe, with_crops, tiny_vae):
    recipe = resolve(Site(), str(speedrun_recipe), {"train": {"global_batch": 30}})
    with task_of(recipe).dataset(recipe, with_crops).batches(Rank(), range(1)) as batches:
        (batch,) = batches
    views = batch.random.integers("view", 2)
    assert 5 < views.sum() < 25
    stored, other = (batch["moments"][torch.arange(30), each, 0] for each in (views, 1 - views))
    encoded = VAE(str(tiny_vae), 0.18215, CPU).encode(batch["pixels"]).result()[:, 0]
    assert relative_error(stored, encoded) < 0.03 < 0.3 < relative_error(other, encoded)


def test_a_damaged_crop_is_refused(speedrun_recipe, with_crops):
    shutil.copytree(with_crops, "data")
    flip_byte("data/shard-00001.tar", int(np.load("data/shard-00001.index.npy")["crop_offset"][3]) + 200)
    recipe = resolve(Site(), str(speedrun_recipe), {"train": {"global_batch": 30}})
    _, read = task_of(recipe).dataset(recipe, Path("data")).open(Rank())
    with pytest.raises(Exception, match=r"shard-00001\.tar is damaged"):
        read(0)


def test_a_killed_run_resumes_bit_for_bit_and_its_teacher_may_move(dit, speedrun_recipe, with_crops, tiny_teacher):
    with started("train", speedrun_recipe, data=with_crops, out="run", steps=10**6) as process:
        wait_for(Path("run/checkpoints/step-00000005/manifest.json").exists)
    assert process.exitcode == -signal.SIGKILL
    steps = max(20, max(checkpoints(Path("run"))) + 5)
    shutil.copytree(tiny_teacher, "moved")
    dit.ok("train", speedrun_recipe, data=with_crops, out="run", teacher="moved", steps=steps)
    dit.ok("train", speedrun_recipe, data=with_crops, out="undisturbed", steps=steps)
    assert_same_state("run", "undisturbed", steps)
    assert {"alignment", "class_token"} <= metrics("run")[-1].keys()
    random_dinov2(Path("moved"), width=16, depth=1)
    refusal = dit.refuses("train", speedrun_recipe, data=with_crops, out="run", teacher="moved", steps=steps + 5)
    assert "the teacher's weights or config differ" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_two_ranks_train_as_one_does_under_every_stage(dit, speedrun_recipe, with_crops, zero):
    train = ("train", speedrun_recipe, "--model.dropout=0", "--precision=fp32", "--data", with_crops)
    dit.ok(*train, out="one", steps=6)
    for steps in (3, 6):
        dit.ok(*train, out="two", steps=steps, ranks_per_node=2, zero=zero, micro_batch=2)
    for (part, ours), theirs in zip(checkpoint("two", 6).items(), checkpoint("one", 6).values(), strict=True):
        assert relative_error(ours, theirs) < 1e-3, part


@pytest.mark.parametrize("guide", ["null-class", "path-drop", "checkpoint"])
def test_sampling_needs_no_teacher_and_equals_a_loop_written_from_the_formulas(
    dit, speedrun, tiny_vae, tiny_teacher, guide
):
    flags = {"count": 3, "steps": 4, "precision": "fp32", "guidance": 9, "labels": "balanced", "guide": guide}
    flags |= {"guide_step": 5} if guide == "checkpoint" else {}
    Path(tiny_teacher).rename("away")
    try:
        dit.ok("sample", speedrun, "out", "--guidance-interval", 0.3, 1, sampler="sde", **flags)
    finally:
        Path("away").rename(tiny_teacher)

    model, y, random = package.load(speedrun), torch.arange(3), RowRandom.of(torch.arange(3), "sample", 0)
    weak = package.load(speedrun, step=5) if guide == "checkpoint" else model
    weak_labels = y if guide == "checkpoint" else torch.full_like(y, 3)

    def velocity(network, state, s, labels, **options):
        x, token = state[:, :64].view(3, 4, 4, 4).float(), state[:, 64:].float()
        x, token = network(x, torch.full((3,), s), labels, class_token=token, **options)
        return torch.cat([x.flatten(1), token], dim=1).detach()

    times = [s / (1.5 - 0.5 * s) for s in (0, 0.32, 0.64, 0.96, 1)]
    state = random.normal("start", (80,)).double()
    for step, s in enumerate(times[:-1]):
        h, v = times[step + 1] - s, velocity(model, state, s, y)
        if s >= 0.3:
            low = velocity(weak, state, s, weak_labels, path_drop=torch.full((3,), guide == "path-drop"))
            v = low + 9 * (v - low)
        state = state + h * ((1 + s) * v - state)
        state += (step < 3) * (2 * (1 - s) * h) ** 0.5 * random.normal(f"step {step}", (80,))
    expected = VAE(str(tiny_vae), 0.18215, CPU).decode(state[:, :64].view(3, 4, 4, 4).float()).result()
    assert np.abs(pixels_of("out") - expected.numpy()).max() <= 1
    refusal = dit.refuses("sample", speedrun, "out", guidance=9, guide="checkpoint", guide_step=10)
    assert ("the guide's weights differ" if guide == "checkpoint" else f'guide is "{guide}" there') in refusal


def test_guides_that_cannot_work_are_refused(dit, speedrun, trained, trained_text):
    def refusal(run, **flags):
        return dit.refuses("sample", run, "out", guidance=2, **flags)

    assert "trained with `sprint`" in refusal(trained, guide="path-drop")
    assert "needs `guide_step`" in refusal(speedrun, guide="checkpoint")
    assert "needs `guide: checkpoint`" in refusal(speedrun, guide_step=5)
    assert "would guide itself" in refusal(speedrun, guide="checkpoint", guide_step=20)
    assert "trained longer" in refusal(speedrun, guide="checkpoint", guide_step=10, step=5)
    assert "differ in their objective" in refusal(speedrun, guide="checkpoint", guide_model=trained)
    assert "cannot guide" in refusal(speedrun, guide="checkpoint", guide_model=trained_text["plaid"])
    assert "other than 1" in dit.refuses("sample", speedrun, "out", guide="path-drop")
    assert "models of images" in dit.refuses("sample", trained_text["plaid"], "out", protocol="sr-dit")


def test_a_flag_turns_the_teacher_off(dit, speedrun_recipe, latents):
    plan = dit.ok("train", speedrun_recipe, "--model.no-class-token", teacher="none", data=latents, dry_run=True)
    assert "teacher: null" in plan.out


def test_the_protocols_are_the_papers(dit, speedrun):
    Path("own.py").write_text("from dit.objectives.flow.samplers import Euler\nclass Own(Euler, name='sde'): pass")
    said = dit.ok("sample", speedrun, "out", protocol="sr-dit", extensions="own.py", dry_run=True).err
    assert "differ from it in sampler" in said
    plan = dit.ok("sample", speedrun, "out", protocol="sr-dit", dry_run=True).out
    assert all(line in plan for line in ("protocol: sr-dit", "sampler: sde", "labels: balanced", "steps: 250"))
    assert "2.3 on 4 channels from 0.15" in dit.ok("sample", speedrun, "out", protocol="reg-guided", dry_run=True).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model.sprint"], "depth over 4"),
        (["--model.path-drop=0.2"], "needs `sprint`"),
        (["--model.objective=flow", "--model.class-token"], "needs a `train.teacher`"),
        (["--model.time-shift=2"], "for flow matching"),
        (["--alignment-weight=1"], "needs a `teacher`"),
        (["--teacher=facebook/dinov2-base"], "--crops"),
        (["--model.value-residual", "--routing-share=0.5", "--routing-blocks", 0, 1], "every token in the first"),
        (["--score-every=5", "--sample.ema-width=0.1"], "needs `train.posthoc_ema`"),
    ],
)
def test_settings_that_cannot_work_are_refused(dit, recipe, latents, flags, cause):
    assert cause in dit.refuses("train", recipe, *flags, data=latents, out="run")


def test_a_depth_past_the_last_block_and_another_kind_of_teacher_are_refused(
    dit, speedrun_recipe, with_crops, tiny_vae
):
    train = ("train", speedrun_recipe, "--data", with_crops, "--out=run")
    assert "there are 4 blocks" in dit.refuses(*train, alignment_depths=5)
    assert "not the config of a DINOv2" in dit.refuses(*train, teacher=tiny_vae)


def test_a_mixed_ema_is_near_the_average_of_every_steps_weights(dit, recipe, latents):
    flags = {"posthoc_ema": True, "checkpoint_every": 1, "snapshot_every": 2, "keep_checkpoints": 99}
    dit.ok("train", recipe, data=latents, out="run", **flags)
    raw = torch.stack([checkpoint("run", step)["raw"].double() for step in range(1, 21)])

    def exact(gamma, steps):
        return ((torch.arange(steps + 1.0).double() / steps) ** (gamma + 1)).diff() @ raw[:steps]

    assert relative_error(checkpoint("run", 20)["ema-0.05"], exact(16.97, 20)) < 1e-5
    assert relative_error(checkpoint("run", 20)["ema-0.10"], exact(6.94, 20)) < 1e-4
    for step in (20, 15):  # A gamma of 3 has the width sqrt(4 / 150).
        mixed = joined(package.load("run", step=step, ema_width=(4 / 150) ** 0.5).state_dict())
        nearest = checkpoint("run", step)["ema-0.10"]
        assert relative_error(mixed, exact(3, step)) < 0.05 * relative_error(nearest, exact(3, step))


def test_snapshots_keep_their_averages_and_a_damaged_or_missing_one_shows(dit, speedrun, trained):
    shutil.copytree(speedrun, "run")
    kept = {file.stem for file in Path("run/checkpoints/step-00000005").glob("*.safetensors")}
    assert kept == {"ema", "ema-0.05", "ema-0.10"}
    sample = ("sample", "run", "out", "--count=2", "--steps=2")
    assert "mixed from 8 saved averages" in dit.ok(*sample, ema_width=0.15).err
    with contextlib.chdir("run/checkpoints/step-00000020"):
        assert package.load(".", ema_width=0.15).config.sprint
    assert "ema_width is 0.15 there" in dit.refuses(*sample)
    assert "raw weights" in dit.refuses(*sample, "--no-ema", ema_width=0.15)
    assert "`posthoc_ema`" in dit.refuses("sample", trained, "other", ema_width=0.1)
    flip_byte("run/checkpoints/step-00000005/ema-0.05.safetensors", -1)
    assert "does not match its checksum" in dit.refuses("sample", "run", "other", ema_width=0.1)
    shutil.rmtree("run/checkpoints/step-00000005")
    assert "snapshots that the EMA is mixed from differ" in dit.refuses(*sample, ema_width=0.15)


def test_the_emas_width_is_an_axis_of_a_sweep_and_of_its_report(
    dit, speedrun, speedrun_recipe, with_crops, tiny_dinov2
):
    ways, fid = {"sample.ema_width": [0.05, 0.2]}, {"features": "dinov2-small", "weights": str(tiny_dinov2)}
    dit.ok(
        "sweep", write_sweep(speedrun_recipe, with_crops, runs=[str(speedrun)], evaluations=ways, fid=fid), out="out"
    )
    rows = list(csv.DictReader(Path("out/report.csv").read_text("utf-8-sig").splitlines()))
    assert sorted(row["ema_width"] for row in rows) == ["0.05", "0.2"]
    assert len({row["fd_dinov2_small"] for row in rows}) == 2
    assert "against Width of the post-hoc EMA" in Path("out/report.html").read_text()


def test_speedrun_b_costs_at_most_135_gflop_an_image_with_its_teacher():
    from transformers import Dinov2Config, Dinov2Model

    recipe = resolve(Site(), "speedrun-b-256", {})
    config = task_of(recipe).likely_config(recipe, Path("none"))
    assert (config.latent_shape, config.tokens, config.time_shift) == ((32, 16, 16), 257, 2**0.5)
    model = counting.on_meta(task_of(recipe).train_spec(recipe, config).build).set_execution(Execution())
    teacher = counting.on_meta(lambda: Dinov2Model(Dinov2Config(image_size=224, patch_size=14)))
    with FlopCounterMode(display=False) as counter:
        with torch.no_grad():
            teacher(torch.zeros(1, 3, 224, 224, device="meta"))
        training_loss(model, blank_batch(model, 1, 1).to("meta"), recipe.train.routing_at(0, config))["loss"].backward()
    assert 130e9 < counter.get_total_flops() <= 135e9
    ours = 2e9 * Cost.of(config, recipe.train).step_gflops(recipe.train, 0) / 256
    assert ours == pytest.approx(counter.get_total_flops(), rel=0.002)


def test_the_shipped_sweep_ends_at_the_recipe():
    members = Sweep.read(ROOT / "sweeps/speedrun.yaml", Site(), {}, None, None).members
    recipe, last = resolve(Site(), "speedrun-b-256", {"train": {"score_every": 100_000}}), members[-1].trial.recipe
    assert (last.model, last.train) == (recipe.model, recipe.train)
    assert len({(member.model, member.trial.recipe.train) for member in members}) == len(members)
    assert resolve(Site(), "speedrun-xl-256", {}).model.model_dump(include={"depth", "patch"}) == {
        "depth": 28,
        "patch": 1,
    }
