"""SPRINT, the value residual, the teacher's losses and the post-hoc EMA, against transcriptions of their formulas."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from dit.execution import Execution
from dit.models.config import Routing
from dit.models.routing import Route
from dit.models.teacher import Teacher
from dit.training import TrainSpec, training_loss
from dit.weights import posthoc
from dit.weights.diffusers_form import config_of
from dit.weights.exported.flow_dit import FlowDiT
from dit.weights.native import Description
from dit.weights.teachers import teacher_folder
from tests.support import picture, random_model, relative_error, taught_batch, taught_model

ROUTING = Routing(range(1, 3), 4)


def twin_of(model):
    """The exported network shares no code with ours."""
    twin = FlowDiT(**config_of(Description(model=model.config, kind="ema")))
    twin.load_state_dict({name: x for name, x in model.state_dict().items() if not name.startswith("auxiliary")})
    return twin


def transcribed(twin, x, s, y, token, kept, is_dropped):
    """One image through two dense and two sparse blocks. Return both velocities, and the first two blocks' outputs."""
    outputs = []

    def sparse(block, inputs):
        h, condition, angles, first_values = inputs
        return h if len(h[0]) == len(kept) else h[:, kept], condition, angles[kept], first_values[:, :, kept]

    def after(block, inputs, output):
        outputs.append(output)
        return output[0], outputs[0][1]

    hooks = [block.register_forward_pre_hook(sparse) for block in twin.blocks[1:3]]
    hooks += [block.register_forward_hook(after) for block in twin.blocks[:2]]

    def scatter(block, inputs, output):
        g = twin.sprint.mask.repeat(1, 17, 1)
        g[:, kept] = g[:, kept] if is_dropped else output[0]
        return g, outputs[0][1]

    hooks.append(twin.blocks[2].register_forward_hook(scatter))
    velocities = twin(x[None], s[None], y[None], token[None])
    for hook in hooks:
        hook.remove()
    return *(v[0] for v in velocities), outputs[0][0][0], outputs[1][0][0]


@pytest.mark.parametrize("off", ["", "swiglu rms_norm", "rotary qk_norm", "sprint class_token value_residual"])
def test_the_network_equals_its_exported_twin(off):
    model = taught_model(patch=2, latent_size=8, channels=3, **dict.fromkeys(off.split(), False))
    inputs = (torch.randn(2, 3, 8, 8), torch.rand(2), torch.arange(2))
    token = torch.randn(2, 16) if model.config.class_token else None
    for path_drop in (False, True)[: 1 + model.config.sprint]:
        ours, theirs = (each(*inputs, class_token=token, path_drop=path_drop) for each in (model, twin_of(model)))
        for actual, expected in zip([ours] if token is None else ours, theirs, strict=False):
            assert relative_error(actual, expected) < 1e-5


def test_the_loss_and_its_gradient_equal_a_transcription_that_takes_one_image_at_a_time():
    model = taught_model(path_drop=0.5, time_shift=2)
    batch, twin = taught_batch(model, torch.arange(12)), twin_of(model)
    terms, random, projector = (
        training_loss(model, batch, ROUTING),
        batch.random,
        model.auxiliary_losses.alignment.projector,
    )

    u, eps, token_eps = (
        random.uniform("time").float(),
        random.normal("noise", (4, 4, 4)),
        random.normal("class token", (16,)),
    )
    times, kept, dropped = u / (2 - u), Route.draw(ROUTING, 17, random).kept, random.uniform("path drop") < 0.5
    assert (0 < dropped.sum() < 12, 0 < (kept == 0).sum() < 12) == (True, True)
    rows = []
    for i, (x0, y, features, s) in enumerate(
        zip(batch["latents"], batch["conditions"], batch["features"], times, strict=True)
    ):
        x, token = (1 - s) * eps[i] + s * x0, (1 - s) * token_eps[i] + s * features[0]
        v, token_v, first, second = transcribed(twin, x, s, y, token, kept[i], dropped[i])
        cosines = [
            (F.normalize(projector(h)) * F.normalize(target)).sum(1).mean()
            for h, target in ((first, features), (second, features[kept[i]]))
        ]
        errors = [(v - (x0 - eps[i])).square().mean(), (token_v - (features[0] - token_eps[i])).square().mean()]
        rows.append(torch.stack([*errors, -sum(cosines) / 2]))
    mse, token_mse, alignment = torch.stack(rows).mean(0)
    loss = mse + 0.5 * alignment + 0.03 * token_mse
    expected = {"loss": loss, "mse": mse, "class_token": token_mse, "alignment": alignment}
    assert {name: x.item() for name, x in terms.items()} == pytest.approx(
        {name: x.item() for name, x in expected.items()}, rel=1e-4
    )
    terms["loss"].backward()
    loss.backward()
    for name, weight in twin.named_parameters():
        assert relative_error(model.get_parameter(name).grad, weight.grad) < 1e-3, name


def test_under_treads_routing_the_survivors_are_aligned_with_their_own_patches():
    """The blocks of a new model are the identity, so each token still shows where it came from."""
    config = random_model(objective="flow", patch=1, depth=4, teacher_width=36, value_residual=True).config
    model = TrainSpec(config, {"alignment_depths": (2,)}).build()
    model.auxiliary_losses.alignment.projector = torch.nn.Identity()
    model.patch_embedding.weight.data.zero_()
    batch = taught_batch(model, torch.arange(3))
    batch["features"][:, 1:] = model.positions
    assert training_loss(model, batch, ROUTING)["alignment"].item() == pytest.approx(-1)


def test_a_new_speedrun_model_predicts_zero_and_mixes_values_by_half():
    model = TrainSpec(taught_model().config).build()
    outputs = model(torch.randn(2, 4, 4, 4), torch.rand(2), torch.arange(2), class_token=torch.randn(2, 16))
    assert not any(x.any() for x in (*outputs, model.sprint.mask))
    assert [block.first_values_share.item() for block in model.blocks[1:]] == [0.5] * 3


def check_teacher(name, size, side):
    from transformers import Dinov2Model

    pixels = torch.from_numpy(np.stack([picture(seed, (size, size)) for seed in range(2)]))
    x = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    resized = F.interpolate(x.permute(0, 3, 1, 2), 14 * side, mode="bicubic", antialias=False)
    expected = Dinov2Model.from_pretrained(teacher_folder(name))(resized).last_hidden_state
    for precision, tolerance in (("fp32", 1e-5), ("bf16", 0.03)):
        teacher = Teacher(name, side, torch.device("cpu"), Execution(precision=precision))
        assert relative_error(teacher(pixels), expected) < tolerance


def test_the_teachers_features_equal_transformers(tiny_teacher):
    check_teacher(tiny_teacher, size=32, side=4)


@pytest.mark.slow
def test_the_real_teachers_features_equal_transformers_also_compiled():
    check_teacher(name := "facebook/dinov2-small", size=256, side=16)
    pixels = torch.from_numpy(np.array(picture(0, (64, 64))))[None]
    plain, compiled = (Teacher(name, 4, torch.device("cpu"), Execution(compile=x)) for x in (False, True))
    assert relative_error(compiled(pixels), plain(pixels)) < 1e-4


def profile(updates, width, length=20_000):
    gamma, k = posthoc.exponent(width), np.arange(length + 1)
    return np.diff(np.minimum(1, k / updates) ** (gamma + 1))


def test_a_profiles_width_is_its_standard_deviation():
    assert [posthoc.exponent(width) for width in (0.05, 0.1)] == pytest.approx([16.97, 6.94], abs=0.005)
    for width in (0.01, 0.13, posthoc.LONGEST):
        weights, times = profile(20_000, width), (np.arange(20_000) + 0.5) / 20_000
        assert np.sqrt(weights @ (times - weights @ times) ** 2) == pytest.approx(width, rel=1e-3)


@pytest.mark.parametrize("width", [0.025, 0.05, 0.07, 0.2])
def test_the_mixture_is_the_least_squares_fit_of_the_profiles(width):
    saved = [(updates, own) for updates in (2500, 5000, 10_000, 15_000, 20_000) for own in (0.05, 0.1)]
    basis, wanted = np.stack([profile(*each) for each in saved], axis=1), profile(20_000, width)
    expected = np.linalg.lstsq(basis, wanted)[0]
    shares, error = posthoc.mixture(saved, (20_000, width))
    assert shares == pytest.approx(expected / expected.sum(), abs=1e-4)
    assert error == pytest.approx(np.linalg.norm(basis @ shares - wanted) / np.linalg.norm(wanted), abs=1e-4)
