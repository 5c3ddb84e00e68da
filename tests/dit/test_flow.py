"""Flow matching against a mixture of Gaussians, whose velocity field is known."""

import math
from functools import partial

import pytest
import torch

from dit.models.config import DiTConfig
from dit.objectives.base import Request
from dit.objectives.ddpm.samplers import DDIM, Ancestral
from dit.objectives.flow.loss import Flow
from dit.objectives.flow.samplers import Euler, EulerMaruyama, Heun
from dit.objectives.guidance import Guidance
from dit.randomness import RowRandom
from tests.support import image_batch, random_model, relative_error, sample_with

WEIGHTS, MEANS, STDS = torch.tensor([[0.3, 0.7], [-2.0, 1.0], [0.5, 0.3]], dtype=torch.float64)
CONFIG = DiTConfig(depth=1, width=4, heads=1, patch=1, objective="flow")


def velocity(x, s, y):
    """E[x_0 - eps | x_s], for each value apart."""
    x, s = x[..., None], s.view(-1, 1, 1, 1, 1)
    variance = (1 - s) ** 2 + (s * STDS) ** 2
    posterior = (WEIGHTS.log() - variance.log() / 2 - (x - s * MEANS) ** 2 / (2 * variance)).softmax(-1)
    return (posterior * (MEANS + (s * STDS**2 - (1 - s)) / variance * (x - s * MEANS))).sum(-1)


def normal_quantiles(count):
    return torch.special.ndtri((torch.arange(count, dtype=torch.float64) + 0.5) / count).view(1, 1, 1, -1)


@pytest.mark.parametrize(("sampler", "steps"), [(Euler, 1000), (Heun, 50)])
def test_the_samplers_recover_the_mixtures_moments(sampler, steps):
    x = sample_with(sampler, velocity, steps, normal_quantiles(4000), torch.zeros(1))
    expected = [
        MEANS,
        MEANS**2 + STDS**2,
        MEANS**3 + 3 * MEANS * STDS**2,
        MEANS**4 + 6 * MEANS**2 * STDS**2 + 3 * STDS**4,
    ]
    for power, moment in enumerate(expected, start=1):
        assert (x**power).mean().item() == pytest.approx((WEIGHTS @ moment).item(), rel=0.01, abs=0.005)


@pytest.mark.parametrize(("sampler", "steps"), [(Euler, 500), (Heun, 50), (EulerMaruyama, 250)])
@pytest.mark.parametrize("shift", [1, 2**0.5])
def test_every_sampler_ends_at_the_mixture_with_and_without_a_time_shift(sampler, steps, shift):
    """The largest gap between the two distribution functions would be about 0.006 by chance alone."""
    request = Request(steps, RowRandom.of(torch.arange(1), "test"), torch.zeros(1), time_shift=shift)
    x = sampler()(velocity, start := normal_quantiles(20_000), request).flatten()
    levels = torch.special.ndtr((x.sort().values[:, None] - MEANS) / STDS) @ WEIGHTS
    assert (levels - torch.special.ndtr(start.flatten())).abs().max() < 0.015
    assert (x.diff() < -0.5).any() == (sampler is EulerMaruyama)  # Only noise lets paths cross.


@pytest.mark.parametrize(("sampler", "order"), [(Euler, 1), (Heun, 2)])
def test_the_error_falls_with_the_order_of_the_method(sampler, order):
    """In one dimension the flow keeps quantiles, so the exact end of every path is known."""
    start = normal_quantiles(20)

    def error(steps):
        x = sample_with(sampler, velocity, steps, start, torch.zeros(1))
        return (torch.special.ndtr((x[..., None] - MEANS) / STDS) @ WEIGHTS - torch.special.ndtr(start)).norm().item()

    assert math.log2(error(128) / error(256)) == pytest.approx(order, abs=0.1)


def draw(loss, model, rows=20_000):
    component = (torch.rand(rows, 4, 1, 1) > WEIGHTS[0]).long()
    x0 = (MEANS[component] + STDS[component] * torch.randn(rows, 4, 1, 1)).float()
    return loss(model, image_batch(x0, torch.full((rows,), 7)))


def test_the_true_velocity_minimises_the_loss():
    change = torch.tensor([0.0, 0, 0], requires_grad=True)

    def model(x, s, y):
        return (1 + change[0]) * velocity(x, s, y).float() + change[1] + change[2] * x

    draw(Flow(CONFIG), model)["loss"].backward()
    assert change.grad.abs().max() < 0.03


@pytest.mark.parametrize("logit_normal", [False, True])
def test_times_have_their_distributions(logit_normal):
    from scipy import stats

    seen = {}
    draw(
        Flow(CONFIG, Flow.Settings(times="logit-normal" if logit_normal else "uniform")),
        lambda x, s, y: seen.update(s=s, y=y) or x,
    )
    assert stats.kstest(*((seen["s"].logit(), "norm") if logit_normal else (seen["s"], "uniform"))).pvalue > 0.01
    assert (seen["y"] == 7).all()


def test_the_direction_loss_is_across_channels_and_has_a_modest_gradient_at_zero():
    batch = image_batch(x0 := torch.randn(8, 4, 3, 3), torch.zeros(8, dtype=torch.int64))
    target, loss = x0 - batch.random.normal("noise", (4, 3, 3)), Flow(CONFIG, Flow.Settings(direction_loss=True))
    for factor, expected in ((1 + torch.rand(8, 1, 3, 3), 0), (-2, 2)):  # each position may have its own length
        terms = loss(lambda *_, factor=factor: factor * target, batch)
        assert (terms["direction"].item(), (terms["loss"] - terms["mse"]).item()) == pytest.approx(
            [expected] * 2, abs=1e-5
        )
    zero = torch.zeros_like(x0, requires_grad=True)
    loss(lambda *_: zero, batch)["loss"].backward()
    assert zero.grad.norm() < 20


@pytest.mark.parametrize(
    ("sampler", "rows"),
    [
        (Euler, [2, 2, 4, 4, 2]),
        (Heun, [2] * 4 + [4] * 4 + [2] * 2),
        (DDIM, [2, 2, 4, 2, 2]),
        (Ancestral, [2, 2, 4, 2, 2]),
    ],
)
def test_the_null_call_is_made_only_inside_the_interval(sampler, rows):
    is_flow, seen = sampler in (Euler, Heun), []
    model = random_model(objective="flow" if is_flow else "ddpm")
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    given = (model, 5, torch.randn(2, 4, 4, 4), torch.arange(2))
    sampler = partial(sample_with, sampler, noise=lambda _: 0)
    partly = sampler(*given, Guidance(3, 4, 5, (0.3, 0.7)))
    assert seen == rows
    assert relative_error(partly, sampler(*given)) > 1e-5
    assert torch.equal(sampler(*given, Guidance(3, 4, 5, (0.31, 0.32))), sampler(*given))
    seen.clear()
    sampler(*given, Guidance(3, 4, 5, (0.7, 1)))
    assert (seen[0], seen[-1]) == (2, 4)  # 1 is the image's end under either objective
