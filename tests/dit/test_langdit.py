"""The network and its head."""

import itertools
import math

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import dit
from dit.execution import Execution
from dit.models import counting
from dit.models import logits as head
from dit.models.building import build
from dit.models.langdit_config import SWITCHES
from dit.models.logits import Logits, Vocabulary
from dit.models.schedules import alpha_sigma
from dit.objectives.langflow import sampler
from tests.dit.toy import chains, text_batch, text_config, text_loss, text_model
from tests.support import FIXTURES, activations_of, relative_error

GOLDEN = FIXTURES / "langflow_tiny.safetensors"
PRESETS = [f"R{number}" for number in range(1, 8)]
GAMMA = torch.tensor([-1.0, 0.5, 3.0])


def state(model, rows=3):
    return torch.randn(rows, 16, model.config.code_width)


def codebook(model):
    return model.config.radius * F.normalize(model.embedding, dim=1)


def gradients(model, loss):
    named = dict(model.named_parameters())
    found = torch.autograd.grad(loss, list(named.values()), allow_unused=True, retain_graph=True)
    return {
        name: gradient for name, gradient in zip(named, found, strict=True) if gradient is not None and gradient.any()
    }


def test_langflows_file_gives_its_authors_logits_and_samples():
    model, golden = dit.load(GOLDEN), load_file(GOLDEN)
    inputs = (golden["forward.z"], golden["forward.gamma"])
    assert (model(*inputs, golden["forward.self_cond"]) - golden["forward.logits"]).abs().max() < 1e-4
    assert (model(*inputs) - golden["forward.logits_no_self_cond"]).abs().max() < 1e-4

    start, stored = golden["sample.z_init"], golden["sample.gammas"]
    assert (sampler.sample(model, start, stored[:2])[1] - golden["sample.z_after_first_step"]).abs().max() < 1e-4
    exact = sampler.levels(model.schedule, 8)
    assert (exact - stored)[0].abs() < 0.02
    assert (exact - stored)[1:].abs().max() < 1e-3
    for gammas, z_tolerance, tolerance in ((stored, 1e-4, 1e-4), (exact, 5e-3, 0.05)):
        logits, z = sampler.sample(model, start, gammas)
        assert (z - golden["sample.z_last"]).abs().max() < z_tolerance
        assert (logits.dense() - golden["sample.logits_last"]).abs().max() < tolerance
        assert torch.equal(logits.argmax(), golden["sample.tokens"])


@pytest.mark.parametrize(
    ("presets", "formulation", "counts"),
    [
        (("R1", "R2"), "langflow", (170_805_332, 327_085_955)),
        (("R3",), "langflow", (170_806_868, 327_087_491)),
        (("R4", "R5"), "langflow", (178_163_540, 334_444_163)),
        (("R6", "R7"), "langflow", (178_171_797, 334_452_420)),
        (("R1",), "plaid", (131_909_219, 211_727_234)),
        (("R7",), "plaid", (139_267_427, 219_085_442)),
    ],
)
def test_parameter_counts(presets, formulation, counts):
    for preset, (vocabulary, count) in itertools.product(presets, zip((50_257, 151_936), counts, strict=True)):
        size = {"width": 768, "depth": 12, "heads": 12, "narrow_condition_width": 128, "vocabulary": vocabulary}
        config = text_config(preset, formulation, **size)
        assert counting.parameters(config) == count


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_gflops_are_what_torch_counts_and_the_activation_estimate_is_a_close_upper_bound(formulation):
    model = text_model("R7", formulation, vocabulary=64, width=128, depth=8, length=128, dropout=0.1)
    z, saved = torch.randn(1, 128, model.config.code_width), {}
    with torch.no_grad(), FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(z, GAMMA[:1])
    assert counter.get_total_flops() == pytest.approx(2e9 * counting.gflops(model.config), rel=1e-3)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(z, GAMMA[:1])
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    values = sum(size for address, size in saved.items() if address not in weights) / 4
    assert 0.5 * activations_of(model.config) < values <= activations_of(model.config)


def test_at_init_every_combination_of_switches_is_the_exact_posterior():
    models = [text_model("R7", "plaid", randomised=False)]
    for values in itertools.product((False, True), repeat=6):
        models.append(text_model(randomised=False, **dict(zip(SWITCHES, values, strict=True))))
    for model in models:
        z, (alpha, sigma) = state(model), alpha_sigma(GAMMA)
        distances = (z[:, :, None] - alpha[..., None] * codebook(model)).double().square().sum(3)
        assert (model(z, GAMMA, state(model)).softmax(2) - (-distances / (2 * sigma**2)).softmax(2)).abs().max() < 1e-5
        unwarmed = model.denoise(z, GAMMA, None, model.vocabulary(), warmup=0.0)
        assert unwarmed.cross_entropy(chains(3))[0].item() == pytest.approx(math.log(8))


def test_at_init_only_the_embedding_the_head_and_the_calibrations_last_layer_learn():
    model = text_model("R7", randomised=False)
    learning = gradients(model, text_loss("langflow")(model, text_batch())["cross_entropy"])
    ends = {f"{layer}.out.{part}" for layer in ("head", "calibration") for part in ("weight", "bias")}
    assert learning.keys() == {"embedding"} | ends


@pytest.mark.parametrize("preset", PRESETS)
def test_detaching_the_shortcut_changes_only_the_embeddings_gradient(preset):
    model, tokens = text_model(preset), chains(3)
    twin, noise = text_model(preset, detach_shortcut=not model.config.detach_shortcut), state(model)

    def loss(model, z):
        return model.denoise(z, GAMMA + 3, None, model.vocabulary()).cross_entropy(tokens)[0]

    assert ("embedding" in gradients(model, loss(model, noise))) == (preset < "R5")
    assert torch.equal(model(noise, GAMMA), twin(noise, GAMMA))
    ours, theirs = (gradients(each, loss(each, 0.2 * each.codes(tokens) + noise)) for each in (model, twin))
    assert [name for name in ours if relative_error(ours[name], theirs[name]) > 1e-5] == ["embedding"]
    assert F.cosine_similarity(ours["embedding"], model.embedding).abs().max() < 1e-5


def test_calibration_is_bounded_and_the_gate_runs_from_unsure_to_sure():
    condition = 100 * torch.randn(200, 32)
    assert torch.equal(text_model("R6", randomised=False).calibration(condition), torch.ones(200))
    kappa = text_model("R6").calibration(condition)
    assert (kappa.min().item(), kappa.max().item()) == pytest.approx((0.5, 2))
    codes = 1 + torch.rand(8, 4)
    vocabulary = Vocabulary.of(torch.eye(8), torch.zeros(8), codes, joined=False, execution=Execution())
    unsure, sure = Logits(vocabulary, torch.stack([torch.zeros(8), 1e4 * torch.eye(8)[3]])[None]).gated_estimate()[0]
    assert unsure.abs().max() < 1e-6
    assert torch.equal(sure, codes[3])


def test_query_key_norm_undoes_a_scaling_of_the_queries():
    for preset, unchanged in (("R2", False), ("R3", True)):
        model = text_model(preset)
        z = state(model)
        before = model(z, GAMMA + 5)
        for block in model.blocks:
            block.attention.qkv.weight.data[:32] *= 7
        assert (relative_error(model(z, GAMMA + 5), before) < 1e-5) == unchanged


@pytest.mark.parametrize(
    ("preset", "compile"), [("R1", False), ("R7", False), pytest.param("R7", True, marks=pytest.mark.slow)]
)
def test_the_chunked_loss_equals_plain_cross_entropy(preset, compile, monkeypatch):
    monkeypatch.setitem(head.LOGITS_AT_ONCE, "cpu", 1)
    model, tokens = text_model(preset, vocabulary=70), torch.randint(70, (11, 16))
    z, gamma = state(model, 11), torch.linspace(1, 6, 11)
    plain = F.cross_entropy(model(z, gamma).transpose(1, 2), tokens, reduction="none")
    model.set_execution(Execution(compile=compile))
    mean, each = model.denoise(z, gamma, None, model.vocabulary()).cross_entropy(tokens)
    assert relative_error(each, plain) < 1e-6
    ours, expected = gradients(model, 3 * mean), gradients(model, 3 * plain.mean())
    assert ours.keys() == expected.keys()
    assert max(relative_error(ours[name], expected[name]) for name in ours) < 1e-4


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.values = max([self.values] + [x.numel() for x in tree_leaves(result) if torch.is_tensor(x)])
        return result


def test_making_the_logits_again_gives_the_same_gradients(monkeypatch):
    model, loss = text_model("R7", "plaid"), text_loss("plaid")
    expected = gradients(model, loss(model, text_batch(11))["loss"])
    monkeypatch.setitem(head.LOGITS_AT_ONCE, "cpu", 1)
    monkeypatch.setattr(head, "_MOST_KEPT_LOGITS", 0)
    ours = gradients(model, loss(model, text_batch(11))["loss"])
    assert max(relative_error(ours[name], expected[name]) for name in expected) < 1e-4


@pytest.mark.parametrize("formulation", ["langflow", "plaid"])
def test_the_heads_memory_does_not_grow_with_the_batch(formulation):
    """At the real vocabulary and length. The tensors have shapes but no values, so it takes no time."""
    from torch._subclasses import FakeTensorMode

    def measure(rows):
        saved = {}
        with FakeTensorMode():
            model = build(text_config("R7", formulation, vocabulary=151_936, length=1024, depth=1))
            loss = text_loss(formulation)
            batch = text_batch(4, tokens=torch.zeros(rows, 1024, dtype=torch.int64))
            keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(id(x), x), lambda x: x)
            with LargestTensor() as largest:
                with keeping:
                    value = loss(model, batch)["loss"]
                value.backward()
        return largest.values, sum(x.numel() for x in saved.values() if 151_936 in x.shape)

    one, three = measure(1), measure(3)
    assert one == three
    assert max(one) < 1024 * 151_936 / 4
