"""The paths that exist only on a GPU, against float32. They need no download, and `--rehearse` runs them on a CPU."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.inputs import random_vae
from dit.execution import Execution
from dit.kernels import activation
from dit.kernels.fusion import fusing
from dit.models.config import PAPER_MODELS
from dit.models.teacher import Teacher
from dit.models.vae import VAE
from dit.randomness import RowRandom
from infra.devices import Hardware, default_device
from infra.engine.memory import state_bytes
from infra.engine.optimizer import AdamW, ParameterGroup
from infra.engine.zero import Engine
from pipeline.folders.weights import prepare_for_sampling
from tests.dit.toy import text_batch, text_loss, text_model
from tests.infra.engines import RATE, Problem
from tests.support import (
    Dit,
    activations_of,
    joined,
    launch,
    losses,
    picture,
    random_model,
    read_json,
    read_shards,
    relative_error,
)

pytestmark = pytest.mark.gpu
CUDA = default_device()
needs_a_real_gpu = pytest.mark.skipif(CUDA.type != "cuda", reason="a CPU cannot imitate this")
PLAIN = ("--no-compile", "--no-cuda-graphs", "--precision=fp32")
WIDE = {"width": 128, "heads": 2, "latent_size": 16}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(scope="session")
def latents(tmp_path_factory, source, tiny_vae):
    """By the plain path, as inputs must not depend on what is tested."""
    folder = tmp_path_factory.mktemp("latents")
    Dit().ok("encode", source, folder, "--no-compile", size=32, vae=tiny_vae, precision="fp32")
    return folder


@contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_kept_its_path(*folders):
    """Or the self-check would hide the very fault that a test is there to find."""
    for folder in folders:
        assert read_json(f"{folder}/manifest.json")["settings"]["stepped_down"] == []


def check_gradients(zero, rank):
    if rank.count > torch.cuda.device_count():  # NCCL refuses two ranks on one card, unless they pass for two hosts
        os.environ |= {"NCCL_HOSTID": f"rank-{rank.index}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    problem = Problem(random_model(**WIDE), global_batch=32 * rank.count, device=rank.device)
    with rank.process_group():
        for micro_batch in (2, 32):
            options = {"zero": zero, "micro_batch": micro_batch, "compile": True, "cuda_graphs": zero < 3}
            assert problem.gradient_error(rank, dtype=torch.bfloat16, **options) < 0.02
            assert problem.gradient_error(rank, dtype=torch.float32, **options) < 1e-4
        engine = problem.engine(rank, AdamW(), dtype=torch.float32, **options)
        for step in range(3):  # From the second on, the weights have come from other ranks.
            engine.step(problem.micro_batches(step), RATE)
        moments, (expected, _) = engine.gather().parts["exp_avg"], problem.plain_training(AdamW(), steps=3)
        assert not rank.is_leader or relative_error(joined(moments), joined(expected["exp_avg"])) < 1e-3


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_the_fast_paths_gradients_equal_the_plain_models(zero, ranks):
    launch(partial(check_gradients, zero), ranks)


@pytest.mark.parametrize(
    "flags",
    [[x, y] for x in ("--no-kernels", "--kernels") for y in ("--precision=bf16", "--precision=fp8")],
    ids=" ".join,
)
def test_the_fast_recipe_follows_float32_through_the_end_of_routing_and_a_resume(dit, recipe, latents, flags):
    model = ("objective=flow", "swiglu", "rms-norm", "qk-norm", "rotary", "width=96", "dropout=0")
    routing = ("--routing-share=0.5", "--routing-blocks", 0, 1, "--routing-until=6")
    train = ("train", recipe, *(f"--model.{name}" for name in model), *routing, "--data", latents)
    if "--precision=fp8" in flags and not Hardware.here().runs_fp8:
        pytest.skip("this GPU has no fp8")
    dit.ok(*train, *PLAIN, out="plain")
    for out, steps in (("run", 3), ("run", 20), ("undisturbed", 20)):
        dit.ok(*train, *flags, out=out, steps=steps)
    assert losses("run") == pytest.approx(losses("plain"), rel=0.03)
    assert losses("run") == pytest.approx(losses("undisturbed"), rel=0.005)
    dit.ok("sample", "run", "samples", *flags, "--guidance-interval", 0.3, 1, count=5, steps=4, guidance=2)
    assert len(read_shards("samples")) == 5
    assert_kept_its_path("run", "samples")


@pytest.mark.parametrize("kernels", ["--no-kernels", "--kernels"])
def test_the_speedrun_recipe_follows_float32_and_is_guided_by_path_drop(dit, speedrun_recipe, with_crops, kernels):
    train = ("train", speedrun_recipe, "--model.width=96", "--model.dropout=0", "--data", with_crops)
    dit.ok(*train, *PLAIN, out="plain")
    for steps in (3, 20):
        dit.ok(*train, kernels, "--precision=bf16", out="run", steps=steps)
    assert losses("run") == pytest.approx(losses("plain"), abs=0.03)
    dit.ok("sample", "run", "samples", kernels, sampler="sde", guide="path-drop", count=5, steps=4, guidance=2)
    assert len(read_shards("samples")) == 5
    assert_kept_its_path("run", "samples")


@needs_a_real_gpu
def test_the_compiled_teacher_never_waits_for_the_device(tiny_teacher):
    pixels = torch.from_numpy(np.stack([picture(seed, (32, 32)) for seed in range(4)]))
    teacher, on_device = Teacher(tiny_teacher, 4, CUDA, Execution(precision="bf16", compile=True)), pixels.to(CUDA)
    teacher(on_device)
    with never_waiting():
        features = teacher(on_device)
    assert relative_error(features, Teacher(tiny_teacher, 4, torch.device("cpu"))(pixels)) < 0.02


@needs_a_real_gpu
def test_peak_memory_stays_within_the_estimate_that_picks_the_micro_batch():
    def check(rank):
        problem = Problem(random_model(**PAPER_MODELS["B/2"], latent_size=32), global_batch=64, device=CUDA)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        with rank.process_group():
            options = {"zero": 2, "micro_batch": 32, "compile": True, "cuda_graphs": True}
            problem.engine(rank, AdamW(), dtype=torch.bfloat16, **options).step(problem.micro_batches(0), 1e-3)
        state = state_bytes(len(joined(problem.model.state_dict())), 1, 2, torch.bfloat16)
        assert torch.cuda.max_memory_reserved() - before < state + 32 * 2 * activations_of(problem.model.config)

    launch(check, 1)


@needs_a_real_gpu
@pytest.mark.parametrize("zero", [1, 2])
def test_a_step_never_waits_for_the_device(zero):
    def check(rank):
        problem = Problem(random_model(**WIDE), global_batch=8, device=CUDA)
        options = {"zero": zero, "micro_batch": 4, "compile": True, "cuda_graphs": True}
        with rank.process_group():
            engine = problem.engine(rank, AdamW(clip_norm=1.0), dtype=torch.bfloat16, **options)
            engine.step(problem.micro_batches(0), 1e-3)
            with never_waiting():
                numbers = engine.step(problem.micro_batches(1), 1e-3)
            assert numbers["applied"]

    launch(check, 1)


@needs_a_real_gpu
def test_random_draws_equal_the_cpus():
    cpu, gpu = (RowRandom.of(torch.arange(9, device=device), 1).normal("x", (999,)) for device in ("cpu", CUDA))
    assert relative_error(gpu, cpu) < 1e-7
    with fusing(True):
        assert relative_error(RowRandom.of(torch.arange(9, device=CUDA), 1).normal("x", (999,)), cpu) < 1e-7


@torch.no_grad()
def test_the_sampling_network_equals_float32():
    x, weight, bias = torch.randn(4, 64, 128), torch.randn(512, 128) / 11, torch.randn(512)
    fused = activation.linear_gelu_fused(*(tensor.to(CUDA, torch.bfloat16) for tensor in (x, weight, bias)))
    assert relative_error(fused, activation.plain(x @ weight.T + bias, gated=False)) < 0.01
    model, inputs = random_model(**WIDE), (torch.randn(4, 4, 16, 16), torch.arange(4) * 333, torch.arange(4))
    expected = model(*inputs)
    tuned = prepare_for_sampling(model, CUDA, Execution(precision="bf16", compile=True))
    assert relative_error(tuned(*(tensor.to(CUDA) for tensor in inputs)), expected) < 0.01


@pytest.mark.parametrize("kernels", [False, True])
def test_the_compiled_fp16_vae_equals_float32(tiny_vae, kernels):
    pixels = torch.from_numpy(np.stack([picture(seed, (64, 64)) for seed in range(4)]))
    plain = VAE(str(tiny_vae), 0.18215, torch.device("cpu"))
    tuned = VAE(str(tiny_vae), 0.18215, CUDA, Execution(precision="bf16", compile=True, kernels=kernels))
    moments = plain.encode(pixels).result()
    assert relative_error(tuned.encode(pixels).result(), moments) < 0.01
    assert relative_error(tuned.decode(moments[:, 0]).result(), plain.decode(moments[:, 0]).result()) < 0.01


@needs_a_real_gpu
def test_the_float32_vae_is_not_rounded_to_tf32(tmp_path):
    name, pixels = random_vae(tmp_path, [64] * 4), torch.from_numpy(np.array(picture(0, (64, 64))))[None]
    cpu, gpu = (VAE(name, 1, x).encode(pixels).result()[:, 0] for x in (torch.device("cpu"), CUDA))
    assert relative_error(gpu, cpu) < 1e-4


def test_the_default_encoding_equals_the_plain_one(dit, source, tiny_vae, latents):
    dit.ok("encode", source, "tuned", size=32, vae=tiny_vae)
    tuned, plain = (np.stack([x["moments.npy"] for x in read_shards(folder)]) for folder in ("tuned", latents))
    assert relative_error(tuned, plain) < 0.01
    assert_kept_its_path("tuned")


def test_the_default_run_follows_float32_resumes_and_samples(dit, recipe, latents):
    train = ("train", recipe, "--data", latents, "--model.dropout=0")
    dit.ok(*train, *PLAIN, out="plain")
    for steps in (7, 20):
        dit.ok(*train, out="run", steps=steps)
    assert losses("run") == pytest.approx(losses("plain"), rel=0.02)
    dit.ok("sample", "run", "samples", count=5, steps=4, guidance=2)
    assert len(read_shards("samples")) == 5
    assert_kept_its_path("run", "samples")


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_text_gradients_equal_the_plain_models_and_a_step_never_waits(formulation):
    def check(rank):
        model = text_model("R7", formulation, vocabulary=1001, width=128, heads=2).to(CUDA)
        batch = text_batch(16).to(CUDA)
        loss = text_loss(formulation).to(CUDA)
        named = dict(model.named_parameters())
        expected = dict(zip(named, torch.autograd.grad(loss(model, batch)["loss"], list(named.values())), strict=True))
        adamw = AdamW(betas=(0.0, 0.999), groups=dict.fromkeys(model.float32_names(), ParameterGroup()))
        model.cpu().set_execution(Execution(compile=True))
        with rank.process_group():
            engine = Engine(
                model,
                loss,
                batch.split(8)[0],
                adamw,
                Execution(precision="bf16", micro_batch=8, accumulation=2, compile=True, cuda_graphs=True),
                rank,
            )
            engine.step(batch.split(8), 0.0)
            with never_waiting() if CUDA.type == "cuda" else nullcontext():
                engine.step(batch.split(8), 0.0)
            assert relative_error(joined(engine.gather().parts["exp_avg"]), joined(expected)) < 0.03

    launch(check, 1)


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_the_default_text_run_resumes_samples_and_is_bounded(dit, text_recipe, prose, formulation):
    train = ("train", text_recipe, "--data", prose, f"--langdit.formulation={formulation}", "--langdit.dropout=0")
    dit.ok(*train, *PLAIN, out="plain")
    for steps in (7, 20):
        dit.ok(*train, out="run", steps=steps)
    assert losses("run") == pytest.approx(losses("plain"), rel=0.05)
    dit.ok("sample", "run", "samples", count=5, steps=4)
    assert len(read_shards("samples")) == 5
    assert_kept_its_path("run", "samples")
    assert 0 < dit.json("nll", "run", prose, steps=4, count=4)["nll"] < 100
