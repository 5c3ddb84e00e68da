"""Each Triton kernel against its plain definition: on a GPU if there is one, and else under Triton's interpreter."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from dit.execution import Execution
from dit.kernels import activation, fp8, group_norm, vocabulary
from dit.kernels.attention import attend
from dit.kernels.float32 import exact_float32
from dit.kernels.query_key import queries_keys_values
from dit.kernels.residual_norm import residual_norm
from dit.models.vae import VAE
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.loss import loss_terms
from tests import imitation
from tests.dit.toy import text_batch, text_loss, text_model
from tests.infra.engines import Problem
from tests.support import joined, launch, picture, random_model, relative_error

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
pytestmark = pytest.mark.kernel
KERNELS, FP8, BOTH = Execution(kernels=True), Execution(precision="fp8"), Execution(kernels=True, precision="fp8")
FP8_TOLERANCE = 0.06
"""Of one product. e4m3 has three bits after the point, so each operand is off by about 2.7%."""


@pytest.fixture(autouse=True)
def _rounding_as_on_a_gpu(monkeypatch):
    imitation.rounding(monkeypatch)


def randn(*shape):
    return torch.randn(*shape, device=DEVICE)


def with_gradients(function, inputs, dtype, execution):
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    outputs = function(execution, *leaves)
    weights = [torch.linspace(0, 300, x.numel(), device=DEVICE).sin().view(x.shape) for x in outputs]
    total = sum((x * weight).sum() for x, weight in zip(outputs, weights, strict=True))
    return [*outputs, *filter(torch.is_tensor, torch.autograd.grad(total, leaves, allow_unused=True))]


def assert_as_plain(function, *inputs):
    """Every output and gradient: equal in float32, and in bf16 at most 1.5 times as far from that as plain bf16."""
    exact, fused, plain_bf16, fused_bf16 = (
        with_gradients(function, inputs, dtype, execution)
        for dtype in (torch.float32, torch.bfloat16)
        for execution in (Execution(), KERNELS)
    )
    for number, (expected, ours, rough, ours_rough) in enumerate(
        zip(exact, fused, plain_bf16, fused_bf16, strict=True)
    ):
        assert relative_error(ours, expected) < 1e-5, number
        assert relative_error(ours_rough, expected) <= 1.5 * relative_error(rough, expected), number


@pytest.mark.parametrize("with_branch", [False, True])
@pytest.mark.parametrize(("kind", "with_gain"), [(nn.LayerNorm, False), (nn.LayerNorm, True), (nn.RMSNorm, True)])
def test_residual_norm(kind, with_gain, with_branch):
    def function(execution, h, branch, modulation, gain):
        norm = kind(72, eps=1e-3, elementwise_affine=False)
        del norm.weight
        norm.weight, (shift, scale, gate) = gain if with_gain else None, modulation.chunk(3, dim=-1)
        return residual_norm(h, norm, shift, scale, execution, *(branch, gate) * with_branch)

    assert_as_plain(function, 3 + randn(2, 19, 72), randn(2, 19, 72), 0.3 * randn(2, 1, 216), 1 + randn(72))


@pytest.mark.parametrize("gated", [False, True])
def test_activation(gated):
    def function(execution, x, weight, bias):
        return [activation.activated(x, weight, bias, gated, execution)]

    assert_as_plain(function, randn(3, 13, 8), randn(2100, 8), randn(2100))


@pytest.mark.parametrize(
    ("with_gains", "angles"), [(True, None), (False, (9, 6)), (True, (9, 6)), (True, (2, 1, 9, 6))]
)
def test_query_key(with_gains, angles):
    angles = angles and 3 * randn(*angles)
    rotation = None if angles is None else torch.stack([angles.cos(), angles.sin()])

    def function(execution, qkv, gains):
        return queries_keys_values(qkv, 3, tuple(gains) if with_gains else None, rotation, execution)

    assert_as_plain(function, randn(2, 9, 108), 1 + randn(2, 12))


@pytest.mark.parametrize("words", [70, 20_000])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-3)])
def test_vocabulary(words, dtype, tolerance):
    logits, tokens = 3 * randn(5, words), torch.tensor([0, 1, 33, words - 9, words - 8], device=DEVICE)
    logits[:, -7:], logits[1, 1], logits[2] = -1e30, 300, logits[2] - 200  # padding, certainty, and all far below 0
    logits = logits.to(dtype)
    p = logits.double().softmax(1)
    expected = {
        vocabulary.softmax: ((0.7,), [(logits.double() / 0.7).softmax(1)]),
        vocabulary.softmax_and_entropy: ((), [p, -torch.xlogy(p, p).sum(1)]),
        vocabulary.grad_and_surprisal: (
            (tokens,),
            [p - nn.functional.one_hot(tokens, words), -p[range(5), tokens].log()],
        ),
    }
    for plain, (arguments, wanted) in expected.items():
        for function in (plain, vocabulary.KERNELS[plain]):
            results = function(logits, *arguments)
            for result, exact in zip([results] if torch.is_tensor(results) else results, wanted, strict=True):
                assert relative_error(result, exact) < tolerance, function


@pytest.mark.parametrize(("with_bias", "with_skip"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_group_norm(with_bias, with_skip, dtype, tolerance):
    x, skip = ((2 + randn(2, 96, 23, 25)).to(dtype, memory_format=torch.channels_last) for _ in range(2))
    bias, gain, shift = randn(3, 96).to(dtype)
    arguments = (x, bias if with_bias else None, skip if with_skip else None, gain, shift, 32, 1e-6)
    for ours, plain in zip(group_norm.fused_added_norm(*arguments), group_norm.added_norm(*arguments), strict=True):
        assert ours.stride() == plain.stride()
        assert not plain.numel() or relative_error(ours, plain) < tolerance


@pytest.mark.parametrize("coarsest", ["", "Attn"])
def test_the_vae_with_fused_norms_equals_diffusers(coarsest):
    from diffusers import AutoencoderKL

    blocks = {
        "down_block_types": [*["DownEncoderBlock2D"] * 3, f"{coarsest}DownEncoderBlock2D"],
        "up_block_types": [f"{coarsest}UpDecoderBlock2D", *["UpDecoderBlock2D"] * 3],
    }
    AutoencoderKL(**blocks, block_out_channels=[8, 16, 16, 16], layers_per_block=2, norm_num_groups=2).save_pretrained(
        "vae"
    )
    plain, fused = (VAE("vae", 0.18215, DEVICE, execution) for execution in (Execution(), KERNELS))
    pixels = torch.from_numpy(np.array(picture(0, (32, 32))))[None]
    with exact_float32():
        moments = plain.encode(pixels).result()
        assert relative_error(fused.encode(pixels).result(), moments) < 1e-4
        assert (fused.decode(moments[:, 0]).result().int() - plain.decode(moments[:, 0]).result()).abs().max() <= 1


def test_the_golden_loss_and_gradients_hold_on_the_kernels(golden, golden_model):
    model = golden_model.to(DEVICE).set_execution(KERNELS)
    x, y, t, noise = (golden[name].to(DEVICE) for name in ("forward.x", "forward.y", "forward.t", "loss.noise"))
    assert relative_error(model(x, t, y), golden["forward.out"]) < 1e-5
    mse, vb = loss_terms(model, Chain(device=DEVICE), x, y, t, noise)
    (mse + vb).mean().backward()
    assert relative_error(model.blocks[0].attention.qkv.weight.grad, golden["loss.grad_block0_qkv"]) < 1e-5


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_text_losses_and_gradients_hold_on_the_kernels(formulation):
    batch, results = text_batch(4).to(DEVICE), []
    loss = text_loss(formulation).to(DEVICE)
    for execution in (Execution(), KERNELS):
        model = text_model("R7", formulation).to(DEVICE).set_execution(execution)
        (value := loss(model, batch)["loss"]).backward()
        results.append((value, joined({name: weight.grad for name, weight in model.named_parameters()})))
    assert all(relative_error(ours, plain) < 1e-4 for plain, ours in zip(*results, strict=True))


@pytest.mark.parametrize(("execution", "tolerance"), [(KERNELS, 0.02), (BOTH, 2 * FP8_TOLERANCE)])
@pytest.mark.slow
def test_the_compiled_engine_takes_the_kernels(execution, tolerance):
    def check(rank):
        problem = Problem(random_model(width=48, depth=2), global_batch=4, device=DEVICE)
        problem.execution, options = (
            execution,
            {"micro_batch": 2, "compile": True, "cuda_graphs": DEVICE.type == "cuda"},
        )
        torch.compiler.reset()
        with rank.process_group():
            assert problem.gradient_error(rank, zero=2, dtype=torch.bfloat16, **options) < tolerance

    launch(check, 1)


def test_an_outlier_saturates_nothing_and_harms_no_other_token():
    x, weight = randn(32, 64).bfloat16(), randn(48, 64).bfloat16()
    clean = fp8.linear(x, weight, None, fp8=True)
    x[0, 0], x[1], x[2], x[3, 5], x[4, 5] = 1e20, x[1] * 1e-20, 0, float("inf"), float("nan")
    out, exact = fp8.linear(x, weight, None, fp8=True), x.double() @ weight.double().T
    assert torch.equal(out[5:], clean[5:])
    assert all(0 < relative_error(out[rows], exact[rows]) < FP8_TOLERANCE for rows in (0, 1, slice(5, None)))
    assert not out[2].any()
    assert not out[3:5].isfinite().any()  # so that the step is skipped, and not trained on a clamped value


@pytest.mark.skipif(DEVICE.type == "cpu" and torch.__version__ < "2.16", reason="it may lack scales by row on a CPU")
def test_the_fp8_product_equals_pytorchs_and_its_gradients_are_near_float32():
    x, weight, bias = inputs = randn(2, 16, 64), randn(48, 64), randn(48)
    (codes, scales), (weight_codes, weight_scales) = fp8.quantise(x[0].bfloat16()), fp8.quantise(weight.bfloat16())
    expected = torch._scaled_mm(
        codes, weight_codes.T, scales, weight_scales.T, bias.bfloat16(), out_dtype=torch.bfloat16
    )
    assert relative_error(fp8.linear(x[0].bfloat16(), weight.bfloat16(), bias.bfloat16(), fp8=True), expected) < 5e-3
    exact, rough = (
        with_gradients(lambda execution, *given: [fp8.linear(*given, execution.fp8)], inputs, dtype, execution)
        for dtype, execution in ((torch.float32, Execution()), (torch.bfloat16, FP8))
    )
    assert all(relative_error(ours, wanted) < FP8_TOLERANCE for ours, wanted in zip(rough, exact, strict=True))


def test_the_kernels_cast_to_fp8_as_the_plain_definition_does():
    h, (shift, scale) = randn(2, 5, 48) * torch.logspace(-3, 3, 48, device=DEVICE), randn(2, 2, 1, 48)
    _, normed = residual_norm(h, nn.RMSNorm(48, 1e-6, device=DEVICE), shift, scale, BOTH)
    hidden = activation._forward(h, randn(48), False, True, True)
    for values, *cast in (normed, hidden):
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(cast, fp8.quantise(values), strict=True))


@pytest.mark.parametrize("execution", [FP8, BOTH])
@torch.no_grad()
def test_a_network_in_fp8_is_near_float32_and_a_row_does_not_depend_on_its_batch(execution):
    model = random_model(width=48).to(DEVICE)
    inputs = (randn(3, 4, 4, 4), torch.tensor([0, 500, 999], device=DEVICE), torch.arange(3, device=DEVICE))
    rough = copy.deepcopy(model).cast_weights(torch.bfloat16).set_execution(execution)
    assert relative_error(rough(*inputs), model(*inputs)) < FP8_TOLERANCE
    beside_outliers = inputs[0] * torch.tensor([1, 1e4, 1e4], device=DEVICE).view(3, 1, 1, 1)
    assert torch.equal(rough(beside_outliers, *inputs[1:])[0], rough(*inputs)[0])


@pytest.mark.parametrize("sharpness", [1, 6])
def test_attention_in_bf16_is_as_near_float32_as_pytorchs(sharpness):
    query, key, value = randn(3, 2, 3, 40, 32)
    inputs = (sharpness * query, sharpness * key, value)
    fused = lambda _, *x: [nn.functional.scaled_dot_product_attention(*x).transpose(1, 2).flatten(2)]  # noqa: E731
    exact, theirs = (with_gradients(fused, inputs, dtype, None) for dtype in (torch.float32, torch.bfloat16))
    ours = with_gradients(lambda _, *x: [attend(*x)], inputs, torch.bfloat16, None)
    assert all(relative_error(a, c) < 1.5 * relative_error(b, c) for a, b, c in zip(ours, theirs, exact, strict=True))


@pytest.mark.slow
def test_every_kernel_compiles_for_an_h100_without_spilling_registers():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, Path(__file__).with_name("compile_kernels.py")], env=environment, check=True)


@torch.no_grad()
def test_pytorchs_private_gelu_product_is_called_only_among_the_kernels(monkeypatch):
    calls = []
    monkeypatch.setattr(activation, "linear_gelu_fused", lambda *_: calls.append("private"))
    monkeypatch.setattr(activation, "linear", lambda x, *_: calls.append("public") or torch.ones(2))
    with FakeTensorMode():
        x = torch.empty(8, 8, dtype=torch.bfloat16, device="cuda")
    for execution in (Execution(compile=True), KERNELS):
        activation.activated(x, x, x, False, execution)
    assert calls == ["public", "private"]
