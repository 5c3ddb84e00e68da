"""LangFlow's and Plaid's losses, samplers and bounds."""

import math

import pytest
import torch
from torch.nn import functional as F

from dit.models.langdit import LangDiT
from dit.models.logits import Logits
from dit.models.schedules import alpha_sigma
from dit.objectives.langflow import likelihood
from dit.objectives.langflow import sampler as langflow
from dit.objectives.plaid import sampler as plaid
from dit.objectives.plaid.loss import MOMENTS, row_terms
from dit.randomness import RowRandom
from tests.dit.test_langdit import codebook, gradients, state
from tests.dit.toy import chains, text_batch, text_loss, text_model
from tests.support import relative_error

SHAPE = {f"schedule.{name}" for name in ("steepness", "offset", "height")}


@pytest.fixture
def calls(monkeypatch):
    """The arguments of every call of the network."""
    seen, denoise = [], LangDiT.denoise
    monkeypatch.setattr(LangDiT, "denoise", lambda model, *given: seen.append(given) or denoise(model, *given))
    return seen


def means(*values):
    return dict(zip(MOMENTS, torch.tensor(values, dtype=torch.float64), strict=True))


def test_the_denoising_loss_and_the_schedules_fit_train_different_things():
    model = text_model("R7")
    terms, schedule = (
        text_loss("langflow")(model, text_batch()),
        {f"schedule.{x}" for x in ("location", "scale", "entropy")},
    )
    assert gradients(model, terms["schedule_misfit"]).keys() == schedule
    assert gradients(model, terms["cross_entropy"]).keys() == dict(model.named_parameters()).keys() - schedule
    quantiles = torch.linspace(0.01, 0.99, 9)
    assert relative_error(model.schedule.expected_loss(model.schedule.level(quantiles)), math.log(8) * quantiles) < 1e-6


def test_the_schedule_starts_at_the_released_values_and_moves_with_the_radius():
    released = {"width": 768, "depth": 1, "vocabulary": 2000, "randomised": False}
    ends = text_model(**released).schedule.level(torch.tensor([0, 1]))
    assert ends.tolist() == pytest.approx([2.641, 14.532], abs=1e-3)
    assert text_model(**released, radius=0.1 * 768**0.5).schedule.location.item() == pytest.approx(0.118, abs=1e-3)


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_micro_batches_change_nothing_and_the_bootstrap_has_one_shape_and_no_gradient(formulation, calls):
    model, batch = text_model("R7", formulation), text_batch(12, step=30)
    loss = text_loss(formulation, (1, 2, 1, 5, 1) if formulation == "plaid" else None, shortcut_warmup=100)
    whole = loss(model, batch)["loss"]
    (first, *_), (_, _, self_cond, _, warmup) = calls
    assert (len(first), self_cond.requires_grad, warmup.item()) == (3, False, pytest.approx(0.3))
    assert self_cond.flatten(1).any(1).sum() == 3
    for rows in (1, 6):
        calls.clear()
        parts = torch.stack([loss(model, part)["loss"] for part in batch.split(rows)]).mean()
        assert {len(call[0]) for call in calls[::2]} == {-(-rows // 4)}
        assert parts.item() == pytest.approx(whole.item(), rel=1e-5)
        expected, actual = gradients(model, whole), gradients(model, parts)
        assert max(relative_error(actual[name], expected[name]) for name in expected) < 1e-3


def test_each_row_is_self_conditioned_a_quarter_of_the_time():
    loss = text_loss("langflow")
    chosen = torch.stack([loss.self_conditioned(text_batch(6, step))[0] for step in range(2000)])
    assert chosen.double().mean(0).tolist() == pytest.approx([0.25] * 6, abs=0.03)


def test_the_gate_acts_in_training_only(calls):
    gated, plain = text_model("R7"), text_model("R6")
    for model in (gated, plain):
        text_loss("langflow")(model, text_batch())
    z, gamma = calls[0][:2]
    p = plain(z, gamma).softmax(2)
    weight = 1 - torch.special.entr(p).sum(2, keepdim=True) / math.log(8)
    with_gate, without = (self_cond[self_cond.flatten(1).any(1)] for _, _, self_cond, *_ in calls[1:4:2])
    assert relative_error(without, p @ codebook(plain)) < 1e-5
    assert relative_error(with_gate, weight * without) < 1e-4
    start, gammas = state(gated), langflow.levels(gated.schedule, 4)
    assert torch.equal(*(langflow.sample(model.eval(), start, gammas)[1] for model in (gated, plain)))


def test_the_samplers_make_n_and_k_plus_1_calls_and_euler_keeps_the_noise_of_a_fixed_estimate(calls, monkeypatch):
    model = text_model("R7", "plaid")
    plaid.sample(model, state(model), 5, lambda _: state(model))
    assert len(calls) == 6
    assert (calls[0][1][0].item(), calls[-1][1][0].item()) == pytest.approx((6, -3))
    calls.clear()
    model = text_model()
    codes = model.codes(chains(3)).detach()
    monkeypatch.setattr(Logits, "estimate", lambda *_: codes)
    langflow.sample(model, state(model), langflow.levels(model.schedule, 5))
    noises = [(z - alpha_sigma(gamma)[0] * codes) / alpha_sigma(gamma)[1] for z, gamma, *_ in calls]
    assert len(noises) == 5
    assert max(relative_error(noise, noises[0]) for noise in noises) < 1e-5


def test_plaids_step_keeps_the_forward_process_and_temperature_divides_the_noise():
    x, gamma, next_gamma = torch.full((1, 1000, 200), 0.7, dtype=torch.float64), torch.tensor(1.0), torch.tensor(-0.5)
    (alpha, sigma), (next_alpha, next_sigma) = alpha_sigma(gamma), alpha_sigma(next_gamma)
    z = alpha * x + sigma * torch.randn_like(x)
    noise = (plaid.ancestral_step(z, x, gamma, next_gamma, torch.randn_like(x)) - next_alpha * x) / next_sigma
    assert (noise.mean().item(), noise.std().item()) == pytest.approx((0, 1), abs=0.01)
    assert torch.equal(plaid.tempered(z, x, gamma, 1.0), x)
    assert relative_error(z - alpha * plaid.tempered(z, x, gamma, 0.9), (z - alpha * x) / 0.9) < 1e-6


def test_plaids_schedule_rises_from_0_to_1_with_the_stated_derivative():
    t = torch.linspace(0, 1, 101, dtype=torch.float64, requires_grad=True)
    shape, derivative = text_model("R1", "plaid").schedule.shape(t)
    assert (shape[0].item(), shape[-1].item(), derivative.min().item() > 0) == (0, 1, True)
    assert relative_error(derivative, torch.autograd.grad(shape.sum(), t)[0]) < 1e-12


def test_plaids_gradients_equal_a_direct_transcription_of_its_rules():
    model, tokens = text_model("R7", "plaid").eval(), chains(8)
    t, noise = torch.tensor([0, 0, 0.1, 0.2, 0.4, 0.5, 0.7, 0.9], dtype=torch.float64), state(model, 8)
    chosen, schedule = torch.arange(8) % 4 == 1, model.schedule
    terms = row_terms(model, tokens, t, noise, chosen, 4)
    ours = gradients(model, terms.reconstruction[:2].mean() + terms.diffusion[2:].mean() + terms.prior.mean())

    rows = []
    for row, own in enumerate(chosen):
        spare = (lambda x: x.detach()) if own else (lambda x: x)
        gamma, derivative = map(spare, schedule.stretch(*schedule.shape(t[row : row + 1])))
        codes, (alpha, sigma), s = spare(codebook(model)), alpha_sigma(gamma), spare(schedule.high.double().sigmoid())
        z = (alpha * codes[tokens[row]] + sigma * noise[row]).float()
        self_cond = (model(z, gamma).softmax(2) @ codes).detach() if own else None
        raw = model.denoise(z, gamma, self_cond, model.vocabulary(), 0.0).dense()
        logits = (raw + (alpha / sigma**2).float() * z @ codes.T)[0]
        error = (logits.softmax(1) @ codes - codes[tokens[row]]).square().sum(1).mean()
        term = F.cross_entropy(logits, tokens[row]) if row < 2 else (0.5 * derivative * (-gamma).exp() * error)[0]
        rows.append((term.double(), 0.5 * ((1 - s) + 16 * (s - 1 - s.log()))))
    term, prior = map(torch.stack, zip(*rows, strict=True))
    expected = gradients(model, term[:2].mean() + term[2:].mean() + prior.mean())
    expected |= {name: value for name, value in gradients(model, term[2:].square().mean()).items() if name in SHAPE}
    assert ours.keys() == expected.keys() == dict(model.named_parameters()).keys()
    assert max(relative_error(ours[name], expected[name]) for name in ours) < 1e-4


def test_plaids_shape_descends_the_square_and_self_conditioned_rows_train_only_the_network():
    model = text_model("R7", "plaid")
    t, noise = torch.linspace(0.1, 0.9, 4, dtype=torch.float64), state(model, 4)
    ours = gradients(model, row_terms(model, chains(4), t, noise, t < 0, 4).diffusion.mean())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "register_hook", lambda *_: None)
        expected = gradients(model, row_terms(model, chains(4), t, noise, t < 0, 4).diffusion.square().mean())
    assert max(relative_error(ours[name], expected[name]) for name in SHAPE) < 1e-5
    learning = gradients(model, text_loss("plaid", self_conditioning_every=1)(model, text_batch())["loss"])
    assert learning.keys() == dict(model.named_parameters()).keys() - set(model.float32_names())


def test_plaid_gives_rows_to_its_terms_by_their_standard_deviations():
    loss = text_loss("plaid")
    assert loss.reconstruction_rows(64) == 1
    loss.update_state(means(2, 5, 1, 10) | {"applied": torch.tensor(True)})
    loss.update_state(means(*[math.nan] * 4) | {"applied": torch.tensor(False)})
    assert loss.reconstruction_rows(64) == 64 * 1 / (1 + 3)


@pytest.mark.parametrize(("steps", "expected"), [(32, 2.15), (128, 2.11)])
def test_the_ode_bound_of_uniform_tokens_is_just_above_their_entropy(steps, expected):
    model = text_model(randomised=False, width=16, depth=1, heads=1).eval()
    model.embedding.data = torch.eye(8, 16)
    random = RowRandom.of(torch.arange(400), "test")
    nll = likelihood.negative_log_likelihood(model, torch.randint(8, (400, 16)), random, steps, "none") / 16
    error = nll.std().item() / 20
    assert nll.mean().item() == pytest.approx(expected, abs=0.01 + 3 * error)
    assert error < 0.015


def test_plaids_bound_of_uniform_tokens_is_just_above_their_entropy():
    model, tokens = text_model("R1", "plaid", randomised=False, depth=1).eval(), torch.randint(8, (2048, 16))
    nll = (
        text_loss("plaid").negative_log_likelihood(model, tokens, RowRandom.of(torch.arange(2048), "test"), 8, None)
        / 16
    )
    assert nll.mean().item() == pytest.approx(2.10, abs=0.03)
    with torch.no_grad():
        as_in_training = text_loss("plaid").eval()(model, text_batch(2048, tokens=tokens))["loss"]
    assert as_in_training.item() == pytest.approx(2.10, abs=0.1)
