import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dit.kernels import activation
from dit.models import counting
from dit.models.config import PAPER_MODELS, DiTConfig
from dit.models.dit import DiT
from tests.support import activations_of, random_model, relative_error

BLOCKS = ("adaln-zero", "adaln", "cross-attention", "in-context")
PAPER_TABLE = {  # Gflops, millions of parameters
    **{"S/8": (0.36, 33), "S/4": (1.41, 33), "S/2": (6.06, 33)},
    **{"B/8": (1.42, 131), "B/4": (5.56, 130), "B/2": (23.01, 130)},
    **{"L/8": (5.01, 459), "L/4": (19.70, 458), "L/2": (80.71, 458)},
    **{"XL/8": (7.39, 676), "XL/4": (29.05, 675), "XL/2": (118.64, 675)},
}


def assert_matches_paper(config, gflops, millions):
    assert abs(counting.gflops(config) - gflops) <= 0.005 + 2e-4 * gflops  # the table's rounding, and 0.02%
    assert round(counting.parameters(config) / 1e6) == millions


def inputs(config, rows=2):
    return torch.randn(rows, *config.latent_shape), torch.randint(1000, (rows,)), torch.randint(config.classes, (rows,))


def test_forward_matches_the_authors(golden, golden_model):
    out = golden_model(golden["forward.x"], golden["forward.t"], golden["forward.y"])
    assert relative_error(out, golden["forward.out"]) < 1e-5
    assert relative_error(golden_model.positions, golden["weights.pos_embed"][0]) < 1e-6


@pytest.mark.parametrize("name", PAPER_TABLE)
def test_the_twelve_models_match_the_paper(name):
    assert_matches_paper(DiTConfig(**PAPER_MODELS[name]), *PAPER_TABLE[name])


@pytest.mark.parametrize(
    ("conditioning", "gflops", "millions"),
    [("in-context", 119.37, 449), ("cross-attention", 137.62, 598), ("adaln", 118.56, 600)],
)
def test_the_other_blocks_match_the_paper(conditioning, gflops, millions):
    assert_matches_paper(DiTConfig(**PAPER_MODELS["XL/2"], conditioning=conditioning), gflops, millions)


def test_exact_parameter_counts_and_512_px():
    exact = {"S/8": 33_142_016, "S/2": 32_865_056, "B/2": 130_315_808, "L/2": 457_840_672, "XL/2": 674_834_720}
    assert {name: counting.parameters(DiTConfig(**PAPER_MODELS[name])) for name in exact} == exact
    assert counting.gflops(DiTConfig(**PAPER_MODELS["XL/2"], latent_size=64)) == pytest.approx(524.60, rel=2e-4)


@pytest.mark.parametrize("conditioning", BLOCKS)
def test_gflops_equal_what_torch_counts(conditioning):
    model = random_model(conditioning=conditioning, latent_size=12, patch=3)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(*inputs(model.config, rows=1))
    assert counter.get_total_flops() == round(2e9 * counting.gflops(model.config))


@pytest.mark.parametrize("conditioning", BLOCKS)
def test_the_activation_estimate_is_a_close_upper_bound(conditioning):
    model = random_model(conditioning=conditioning, latent_size=32, width=128, heads=2, depth=8)
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(*inputs(model.config, rows=1))
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    values = sum(size for address, size in saved.items() if address not in weights) / 4
    assert 0.6 * activations_of(model.config) < values <= activations_of(model.config)


@pytest.mark.parametrize("conditioning", BLOCKS)
def test_every_block_starts_at_zero_output_and_hears_step_and_label(conditioning):
    model = random_model(conditioning=conditioning)
    x, t, y = inputs(model.config)
    assert not DiT(model.config)(x, t, y).any()
    out = model(x, t, y)
    assert relative_error(model(x, t + 50, y), out) > 1e-4
    assert relative_error(model(x, t, y + 1), out) > 1e-4
    out.square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_initialisation_follows_the_paper():
    model = DiT(DiTConfig(depth=1, width=256, heads=4, patch=4))
    h = torch.randn(2, 5, 256)
    assert torch.equal(model.blocks[0](h, torch.randn(2, 256)), h)
    for weight in (model.blocks[0].attention.qkv.weight, model.patch_embedding.weight):
        assert weight.abs().max().item() == pytest.approx((6 / sum(weight.shape)) ** 0.5, rel=1e-2)
    for layer in (model.class_embedding, model.time_embedding.up, model.time_embedding.out):
        assert layer.weight.std().item() == pytest.approx(0.02, rel=2e-2)
    assert not any(value.any() for name, value in model.named_parameters() if name.endswith("bias"))


def test_gelu_is_the_tanh_form_and_its_custom_op_is_sound():
    x, weight, bias = torch.randn(2, 3, 8), torch.randn(16, 8), torch.randn(16)
    a = x @ weight.T + bias
    expected = 0.5 * a * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (a + 0.044715 * a**3)))
    assert relative_error(activation.plain(a, gated=False), expected) < 1e-6
    assert relative_error(activation.linear_gelu_fused(x, weight, bias), expected) < 1e-6
    torch.library.opcheck(activation.linear_gelu_fused, (x, weight, bias))
