"""SwiGLU, RMSNorm, query-key norm, rotary positions and token routing for images."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from dit.models import counting
from dit.models.config import BLOCK_SWITCHES, PAPER_MODELS, DiTConfig, Routing
from dit.models.dit import DiT
from dit.models.routing import Route
from dit.randomness import RowRandom
from tests.support import FAST, random_model, relative_error


def inputs(config, rows=2):
    return torch.randn(rows, *config.latent_shape), torch.rand(rows), torch.arange(rows)


def written_out(block, h, condition, places):
    """For one image, with rotation as a product of complex numbers. `places` is each token's (row, column)."""

    def rms(x, norm):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * norm.weight

    def turned(x):
        rates = 10000 ** -(torch.arange(3) / 3)
        angles = torch.cat([places[:, :1] * rates, places[:, 1:] * rates], dim=1)
        return torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)[:, None]

    attention, modulation = block.attention, F.linear(F.silu(condition), block.modulation.weight, block.modulation.bias)
    shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6)
    q, k, v = attention.qkv(rms(h, block.attention_norm) * (1 + scale1) + shift1).view(len(h), 3, 3, 12).unbind(1)
    scores = torch.einsum(
        "ihf,jhf->hij", turned(rms(q, attention.query_norm)), turned(rms(k, attention.key_norm)).conj()
    )
    h = h + gate1 * attention.out(torch.einsum("hij,jhf->ihf", (scores.real / 12**0.5).softmax(2), v).flatten(1))
    first, second = block.mlp.up(rms(h, block.mlp_norm) * (1 + scale2) + shift2).chunk(2, dim=1)
    return h + gate2 * block.mlp.down(first * first.sigmoid() * second)


def test_routed_tokens_keep_their_positions_and_the_others_rejoin_unchanged():
    model, seen = random_model(**FAST, depth=4, latent_size=8), []
    for block in model.blocks:
        block.modulation.bias.data.normal_()  # open gates
        block.register_forward_hook(lambda _, given, out: seen.append((given[0], given[1], out)))
    route = Route.draw(Routing(range(1, 3), 6), 16, RowRandom.of(torch.arange(2), 0))
    assert model(*inputs(model.config), route).shape == (2, 4, 8, 8)
    places = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    for row, kept in enumerate(route.kept):
        h, condition = seen[0][0][row], seen[0][1][row]
        h = written_out(model.blocks[0], h, condition, places)
        for block in model.blocks[1:3]:
            h = h.index_copy(0, kept, written_out(block, h[kept], condition, places[kept]))
        assert relative_error(seen[3][2][row], written_out(model.blocks[3], h, condition, places)) < 1e-5


@pytest.mark.parametrize("changes", [FAST, {}, {"conditioning": "cross-attention"}])
def test_with_a_share_of_zero_the_network_is_exactly_the_unrouted_one(changes):
    model = random_model(**changes, latent_size=8)
    given, route = inputs(model.config), Route.draw(Routing(range(1, 2), 16), 16, RowRandom.of(torch.arange(2), 0))
    assert torch.equal(model(*given, route), model(*given))


def test_each_image_has_its_own_even_choice_of_tokens():
    kept = Route.draw(Routing(range(1), 8), 16, RowRandom.of(torch.arange(4000), 0)).kept
    assert (kept.diff() > 0).all()
    assert (kept.flatten().bincount() / 4000).tolist() == pytest.approx([0.5] * 16, abs=0.03)


@pytest.mark.parametrize("changes", [FAST, {"objective": "flow"}, *({switch: True} for switch in BLOCK_SWITCHES)])
def test_the_counts_of_parameters_and_gflops_equal_torchs(changes):
    model, routing = random_model(**changes, width=60, heads=5, latent_size=8), Routing(range(1, 3), 5)
    assert counting.parameters(model.config) == sum(map(torch.numel, model.parameters()))
    route = Route.draw(routing, 16, RowRandom(torch.arange(1)))
    for taken, gflops in ((None, counting.gflops(model.config)), (route, counting.gflops(model.config, routing))):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            model(*inputs(model.config, rows=1), taken)
        assert counter.get_total_flops() == round(2e9 * gflops)


def test_the_fast_block_keeps_the_papers_size_and_starts_at_zero_output():
    for name in ("B/2", "L/2", "XL/2"):
        assert counting.parameters(DiTConfig(**PAPER_MODELS[name], **FAST)) == pytest.approx(
            counting.parameters(DiTConfig(**PAPER_MODELS[name])), rel=2e-3
        )
    config = random_model(**FAST).config
    assert not DiT(config)(*inputs(config)).any()
