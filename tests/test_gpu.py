"""The paths that exist only on a GPU, against float32. They need no download."""

from functools import partial

import numpy as np
import pytest
import torch

from dit.kernels import activation
from dit.kernels.tuning import Tuning
from dit.models.config import PAPER_MODELS
from dit.models.vae import VAE
from dit.objectives.langflow.loss import LangFlowLoss
from dit.objectives.plaid.loss import PlaidLoss
from dit.objectives.text import TextBatch
from dit.randomness import RowRandom
from infra.engine.memory import state_bytes
from infra.engine.optimizer import AdamW, Apart
from infra.engine.zero import Engine, Execution
from pipeline.weights import prepare_for_sampling
from tests.dit.toy import text_batch, text_model
from tests.infra.engines import Problem
from tests.support import joined, launch, losses, picture, random_model, read_shards, relative_error

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
WIDE = {"width": 128, "heads": 2, "latent_size": 16}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check_gradients(zero, rank):
    problem = Problem(random_model(**WIDE), global_batch=32 * rank.count, device=rank.device)
    with rank.gang():
        for micro_batch in (2, 32):
            tuning = {"zero": zero, "micro_batch": micro_batch, "compile": True, "cuda_graphs": zero < 3}
            assert problem.gradient_error(rank, dtype=torch.bfloat16, **tuning) < 0.02
            assert problem.gradient_error(rank, dtype=torch.float32, **tuning) < 1e-4


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_the_tuned_paths_gradients_equal_the_plain_models(zero, ranks):
    if ranks > torch.cuda.device_count():
        pytest.skip("it needs two GPUs")
    launch(partial(check_gradients, zero), ranks)


@pytest.mark.parametrize("flags", [[], ["--kernels"], ["--kernels", "--precision=fp8"], ["--precision=fp8"]])
def test_the_fast_recipe_follows_float32_through_the_end_of_routing_and_a_resume(dit, recipe, latents, flags):
    model = ("objective=flow", "swiglu", "rms-norm", "qk-norm", "rotary", "width=96", "dropout=0")
    routing = ("--routing-share=0.5", "--routing-blocks", 0, 1, "--routing-until=6")
    train = ("train", recipe, *(f"--model.{name}" for name in model), *routing, "--data", latents)
    dit.ok(*train, "--no-compile", "--no-cuda-graphs", out="plain", precision="fp32")
    for out, steps in (("run", 3), ("run", 20), ("undisturbed", 20)):
        dit.ok(*train, *flags, out=out, steps=steps)
    assert losses("run") == pytest.approx(losses("plain"), rel=0.03)
    assert losses("run") == pytest.approx(losses("undisturbed"), rel=0.005)
    dit.ok("sample", "run", "samples", *flags, "--guidance-interval", 0.3, 1, count=5, steps=4, guidance=2)
    assert len(read_shards("samples")) == 5


def test_peak_memory_stays_within_the_estimate_that_picks_the_micro_batch():
    def check(rank):
        problem = Problem(random_model(**PAPER_MODELS["B/2"], latent_size=32), global_batch=64, device=CUDA)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        with rank.gang():
            tuning = {"zero": 2, "micro_batch": 32, "compile": True, "cuda_graphs": True}
            problem.engine(rank, AdamW(), dtype=torch.bfloat16, **tuning).step(problem.micro_batches(0), 1e-3)
        state = state_bytes(len(joined(problem.model.state_dict())), 1, 2, torch.bfloat16)
        assert torch.cuda.max_memory_reserved() - before < state + 32 * 2 * problem.model.config.activations

    launch(check, 1)


@pytest.mark.parametrize("zero", [1, 2])
def test_a_step_never_waits_for_the_device(zero):
    def check(rank):
        problem = Problem(random_model(**WIDE), global_batch=8, device=CUDA)
        tuning = {"zero": zero, "micro_batch": 4, "compile": True, "cuda_graphs": True}
        with rank.gang():
            engine = problem.engine(rank, AdamW(clip_norm=1.0), dtype=torch.bfloat16, **tuning)
            engine.step(problem.micro_batches(0), 1e-3)
            torch.cuda.set_sync_debug_mode("error")
            try:
                numbers = engine.step(problem.micro_batches(1), 1e-3)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert numbers["applied"]

    launch(check, 1)


def test_random_draws_equal_the_cpus():
    cpu, gpu = (RowRandom.of(torch.arange(9, device=device), 1).normal("x", (999,)) for device in ("cpu", CUDA))
    assert relative_error(gpu, cpu) < 1e-7


@torch.no_grad()
def test_the_sampling_network_equals_float32():
    x, weight, bias = torch.randn(4, 64, 128), torch.randn(512, 128) / 11, torch.randn(512)
    fused = activation.gelu_in_product(*(tensor.to(CUDA, torch.bfloat16) for tensor in (x, weight, bias)))
    assert relative_error(fused, activation.plain(x @ weight.T + bias, gated=False)) < 0.01
    model, inputs = random_model(**WIDE), (torch.randn(4, 4, 16, 16), torch.arange(4) * 333, torch.arange(4))
    expected = model(*inputs)
    tuned = prepare_for_sampling(model, CUDA, torch.bfloat16, Tuning(compile=True))
    assert relative_error(tuned(*(tensor.to(CUDA) for tensor in inputs)), expected) < 0.01


@pytest.mark.parametrize("kernels", [False, True])
def test_the_compiled_fp16_vae_equals_float32(tiny_vae, kernels):
    pixels = torch.from_numpy(np.stack([picture(seed, (64, 64)) for seed in range(4)]))
    plain = VAE(str(tiny_vae), 0.18215, torch.device("cpu"), mixed=False)
    tuned = VAE(str(tiny_vae), 0.18215, CUDA, mixed=True, tuning=Tuning(True, kernels))
    moments = plain.encode(pixels).result()
    assert relative_error(tuned.encode(pixels).result(), moments) < 0.01
    assert relative_error(tuned.decode(moments[:, 0]).result(), plain.decode(moments[:, 0]).result()) < 0.01


def test_the_default_run_resumes_and_samples(dit, recipe, latents, trained):
    for steps in (7, 20):
        dit.ok("train", recipe, data=latents, out="run", steps=steps)
    assert losses("run") == pytest.approx(losses(trained), rel=0.02)
    dit.ok("sample", "run", "samples", count=5, steps=4, guidance=2)
    assert len(read_shards("samples")) == 5


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_text_gradients_equal_the_plain_models_and_a_step_never_waits(formulation):
    def check(rank):
        model = text_model("R7", formulation, vocabulary=1001, width=128, heads=2).to(CUDA)
        batch = TextBatch(*(x.to(CUDA) for x in text_batch(16)))
        moments = torch.zeros(5, dtype=torch.float64, device=CUDA)
        loss = LangFlowLoss(16) if formulation == "langflow" else PlaidLoss(16, moments)
        named = dict(model.named_parameters())
        expected = dict(zip(named, torch.autograd.grad(loss(model, batch)["loss"], list(named.values())), strict=True))
        adamw = AdamW(betas=(0.0, 0.999), apart=dict.fromkeys(model.float32_names(), Apart()))
        model.cpu().tune(Tuning(compile=True))
        with rank.gang():
            engine = Engine(model, loss, batch.split(8)[0], adamw, Execution(2, torch.bfloat16, 8, 2, True, True), rank)
            engine.step(batch.split(8), 0.0)
            torch.cuda.set_sync_debug_mode("error")
            try:
                engine.step(batch.split(8), 0.0)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            assert relative_error(joined(engine.gather().parts["exp_avg"]), joined(expected)) < 0.03

    launch(check, 1)


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_the_default_text_run_resumes_samples_and_is_bounded(dit, text_recipe, prose, trained_text, formulation):
    for steps in (7, 20):
        dit.ok("train", text_recipe, data=prose, out="run", steps=steps, **{"langdit.formulation": formulation})
    assert losses("run") == pytest.approx(losses(trained_text[formulation]), rel=0.05)
    dit.ok("sample", "run", "samples", count=5, steps=4)
    assert len(read_shards("samples")) == 5
    assert 0 < dit.json("nll", "run", prose, steps=4, count=4)["nll"] < 100
