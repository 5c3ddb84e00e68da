"""The paths that exist only on a GPU, against float32. They need no download."""

import numpy as np
import pytest
import torch

from dit.kernels import linear_gelu
from dit.models.vae import VAE
from dit.randomness import RowRandom
from infra.engine.optimizer import AdamW
from infra.launch.local import launch
from pipeline.stages.sample import prepare_for_sampling
from tests.infra.engines import Problem
from tests.support import losses, picture, random_model, read_shards, relative_error

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
WIDE = {"width": 128, "heads": 2, "latent_size": 16}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("micro_batch", [2, 32])
@pytest.mark.parametrize("zero", [1, 2, 3])
def test_the_tuned_paths_gradients_equal_the_plain_models(zero, micro_batch):
    def check(rank):
        problem = Problem(random_model(**WIDE), global_batch=32, device=CUDA)
        tuning = {"zero": zero, "micro_batch": micro_batch, "compile": True, "cuda_graphs": zero < 3}
        with rank.gang():
            assert problem.gradient_error(rank, dtype=torch.bfloat16, **tuning) < 0.02
            assert problem.gradient_error(rank, dtype=torch.float32, **tuning) < 1e-4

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
    fused = linear_gelu.fused(*(tensor.to(CUDA, torch.bfloat16) for tensor in (x, weight, bias)))
    assert relative_error(fused, linear_gelu.plain(x, weight, bias)) < 0.01
    model, inputs = random_model(**WIDE), (torch.randn(4, 4, 16, 16), torch.arange(4) * 333, torch.arange(4))
    expected = model(*inputs)
    tuned = prepare_for_sampling(model, CUDA, torch.bfloat16, compile=True)
    assert relative_error(tuned(*(tensor.to(CUDA) for tensor in inputs)), expected) < 0.01


def test_the_compiled_fp16_vae_equals_float32(tiny_vae):
    pixels = torch.from_numpy(np.stack([picture(seed, (64, 64)) for seed in range(4)]))
    plain = VAE(str(tiny_vae), 0.18215, torch.device("cpu"), mixed=False, compile=False)
    tuned = VAE(str(tiny_vae), 0.18215, CUDA, mixed=True, compile=True)
    moments = plain.encode(pixels)
    assert relative_error(tuned.encode(pixels), moments) < 0.01
    assert relative_error(tuned.decode(moments[:, 0]), plain.decode(moments[:, 0])) < 0.01


def test_the_default_run_resumes_and_samples(dit, recipe, latents, trained):
    for steps in (7, 20):
        dit.ok("train", recipe, data=latents, out="run", steps=steps)
    assert losses("run") == pytest.approx(losses(trained), rel=0.02)
    dit.ok("sample", "run", "samples", count=5, steps=4, guidance=2)
    assert len(read_shards("samples")) == 5
