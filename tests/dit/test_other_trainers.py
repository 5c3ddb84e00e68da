"""Checkpoints as the DiT authors' trainer and its descendants really save them."""

from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import dit as package
from dit.errors import WeightsError
from tests.support import read_json

TABLE = "y_embedder.embedding_table.weight"
SIT = {"model": "SiT-S/2", "path_type": "Linear", "prediction": "velocity"}


def load(content, name="model.pt", **options):
    torch.save(content, name)
    return package.load(name, heads=4, **options)


def outputs(model):
    torch.manual_seed(0)
    return model(torch.randn(2, *model.config.latent_shape), torch.tensor([0.25, 0.75]), torch.tensor([0, 2]))


def prefixed(prefix, state):
    return {prefix + name: x for name, x in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state, other: prefixed("module.", state),
        lambda state, other: {"model": prefixed("module._orig_mod.", state), "step": 7},
        lambda state, other: {"model": other, "ema": prefixed("_orig_mod.", state), "args": {"results": Path("r")}},
        lambda state, other: {"model": other, "ema": prefixed("online_model.", other) | prefixed("ema_model.", state)},
        lambda state, other: {"ema": prefixed("module.", state) | {"n_averaged": torch.tensor(7)}},
        lambda state, other: {"state_dict": prefixed("net.", other) | prefixed("ema_net.", state)},
    ],
)
def test_wrappers_and_prefixes(authors_weights, golden_model, wrap):
    other = {name: 2 * x for name, x in authors_weights.items()}
    assert torch.equal(outputs(load(wrap(authors_weights, other))), outputs(golden_model))


def test_sits_is_a_flow_from_the_first_four_channels(dit, authors_weights, golden_model, tiny_vae):
    model = load({"ema": authors_weights, "model": authors_weights, "args": Namespace(**SIT)})
    assert torch.allclose(outputs(model), outputs(golden_model)[:, :4], atol=1e-6)
    dit.ok("sample", "model.pt", "out", heads=4, count=1, steps=2, decoder=tiny_vae)
    assert read_json("out/manifest.json")["settings"]["sampler"] == "euler"


def test_a_bare_sit_needs_both_its_name_and_its_untrained_variance(authors_weights):
    state = {name: x.clone() for name, x in authors_weights.items()}
    with pytest.raises(WeightsError, match="is named as a SiT, but"):
        load(state, "SiT-XL-2-256.pt")
    state["final_layer.linear.weight"].unflatten(0, (-1, 8))[:, 4:] = 0
    assert load(state, "SiT-XL-2-256.pt").config.objective == "flow"
    with pytest.raises(WeightsError, match="never trained its variance"):
        load(state)


@pytest.mark.parametrize(
    ("extra", "arguments", "cause"),
    [
        ({}, SIT | {"path_type": "GVP"}, "is a SiT with the path GVP"),
        ({}, SIT | {"prediction": "noise"}, "the prediction noise"),
        ({"projectors.0.0.weight": torch.ones(1)}, {}, "is REPA's"),
        ({}, {"share": Fraction(1, 2)}, "but a fractions.Fraction"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(authors_weights, extra, arguments, cause):
    with pytest.raises(WeightsError, match=cause):
        load({"ema": authors_weights | extra, "args": Namespace(**arguments)})


@pytest.mark.parametrize("classes", [1, 3])
def test_without_label_dropout_every_row_is_a_class_and_guidance_is_refused(dit, authors_weights, tiny_vae, classes):
    state = authors_weights | {TABLE: authors_weights[TABLE][:classes]}
    model = load({"ema": state, "args": Namespace(num_classes=classes)})
    assert (model.config.classes, torch.equal(model.class_embedding.weight[:-1], state[TABLE])) == (classes, True)
    flags = {"heads": 4, "count": 1, "steps": 2, "decoder": tiny_vae}
    assert "Guidance needs the null class" in dit.refuses("sample", "model.pt", "out", guidance=2, **flags)
    dit.ok("sample", "model.pt", "out", classes=classes - 1, **flags)
