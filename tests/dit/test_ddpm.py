import pytest
import torch

from dit.objectives.ddpm.chain import Chain, kept_timesteps
from dit.objectives.ddpm.loss import DDPM, loss_terms
from dit.objectives.ddpm.samplers import DDIM, Ancestral
from dit.objectives.guidance import drop_labels, guided
from dit.randomness import RowRandom
from tests.support import image_batch, relative_error, sample_with


def test_loss_and_gradients_match_the_authors(golden, golden_model):
    x, y, t, noise = (golden[name] for name in ("forward.x", "forward.y", "forward.t", "loss.noise"))
    mse, vb = loss_terms(golden_model, Chain(), x, y, t, noise)
    (mse + vb).mean().backward()
    assert relative_error(mse, golden["loss.mse"]) < 1e-5
    assert relative_error(vb, golden["loss.vb"]) < 1e-5
    assert relative_error(golden_model.head.out.weight.grad, golden["loss.grad_final_linear"]) < 1e-5
    assert relative_error(golden_model.blocks[0].attention.qkv.weight.grad, golden["loss.grad_block0_qkv"]) < 1e-5


def test_samplers_match_the_authors(golden, golden_model):
    chain, x, y = Chain(6), golden["sample.x_init"], golden["sample.y"]
    noise = golden["sample.noise"].flip(0).__getitem__
    assert chain.timesteps.tolist() == golden["sample.timesteps"].tolist()
    assert relative_error(sample_with(Ancestral, golden_model, 6, x, y, noise=noise), golden["sample.ddpm"]) < 1e-5
    assert relative_error(sample_with(DDIM, golden_model, 6, x, y), golden["sample.ddim"]) < 1e-5
    with_guidance = guided(golden_model, 1.5, channels=3, null_label=10)
    assert (
        relative_error(sample_with(Ancestral, with_guidance, 6, x, y, noise=noise), golden["sample.ddpm_guided"]) < 1e-5
    )


def test_any_step_count_keeps_distinct_steps_and_both_ends(golden):
    assert kept_timesteps(250) == golden["timesteps_250"].tolist()
    assert kept_timesteps(7) == [0, 166, 333, 500, 666, 832, 999]  # 166.5 and 832.5 go to even
    for steps in range(2, 1001, 7):
        kept = kept_timesteps(steps)
        assert (kept[0], kept[-1], len(set(kept))) == (0, 999, steps)


def test_samplers_recover_a_gaussian_from_its_exact_denoiser():
    mean, std, full = 1.5, 0.5, Chain()

    def exact(x, t, y):
        signal, noise = full.signal[t], full.noise[t]
        eps = noise * (x - signal * mean) / (signal**2 * std**2 + noise**2)
        return torch.cat([eps, torch.zeros_like(eps)], dim=1)

    x, y = torch.randn(64, 4, 8, 8), torch.zeros(64, dtype=torch.long)
    for sampler in (Ancestral, DDIM):
        samples = sample_with(sampler, exact, 333, x, y, noise=lambda _: torch.randn_like(x))
        assert samples.mean().item() == pytest.approx(mean, abs=0.02)
        assert samples.std().item() == pytest.approx(std, abs=0.02)


def test_training_draws_uniform_steps_and_drops_a_tenth_of_the_labels():
    seen = {}

    def spy(x, t, y):
        seen.update(t=t, y=y)
        return torch.cat([x, x], dim=1)

    rows = 50_000
    conditions = drop_labels(torch.full((rows,), 3), 0.1, 7, RowRandom.of(torch.arange(rows), 0))
    DDPM(None)(spy, image_batch(torch.zeros(rows, 4, 1, 1), conditions))
    assert seen["t"].unique().tolist() == list(range(1000))
    assert seen["t"].float().mean().item() == pytest.approx(499.5, abs=4)
    assert seen["y"].unique().tolist() == [3, 7]
    assert (seen["y"] == 7).float().mean().item() == pytest.approx(0.1, abs=0.005)


@pytest.mark.parametrize("channels", [3, 4])
def test_guidance_means_one_thing(golden, golden_model, channels):
    x, t, y = golden["forward.x"], golden["forward.t"], golden["forward.y"]
    conditional, null = golden_model(x, t, y), golden_model(x, t, torch.full_like(y, 10))
    assert torch.equal(guided(golden_model, 1, channels, 10)(x, t, y), conditional)
    assert torch.equal(guided(golden_model, 0, channels, 10)(x, t, y), null)
    for scale in (0.5, 2.5):
        out = guided(golden_model, scale, channels, 10)(x, t, y)
        assert relative_error(out[:, :channels], (null + scale * (conditional - null))[:, :channels]) < 1e-5
        assert relative_error(out[:, channels:], conditional[:, channels:]) < 1e-6
