"""Sizes and forecasts, against figures worked by hand."""

import re
from pathlib import Path

import pytest

from pipeline.planning.forecast import fitting_ranks
from pipeline.planning.pace import Pace, best_node_count
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site
from pipeline.tasks import task_of

XL2 = Pace(flop=6 * 118.6e9 * 256, parameters=675_000_000, depth=28, global_batch=256)


def test_a_step_is_set_by_the_arithmetic_the_host_or_the_network():
    assert XL2.step(8, 250) == (pytest.approx(0.0911, rel=1e-3), "arithmetic")
    assert XL2.step(256, 250) == (pytest.approx(0.0114), "host")
    seconds, limit = XL2.step(16, 250, link=25e9)
    assert (2.7e9 * 15 / 16 / 25e9 < seconds < 2.7e9 * 15 / 16 / 25e9 + 0.0911 / 2, limit) == (True, "network")


def test_more_nodes_pay_only_on_a_fast_network():
    assert best_node_count(XL2.paying_nodes(8, 250, link=25e9)) == 1
    assert best_node_count(XL2.paying_nodes(8, 250, link=400e9)) == 8


@pytest.mark.parametrize(
    ("model", "train", "ranks"),
    [
        ({"name": "S/8"}, {}, 1),
        ({"name": "S/2"}, {}, 2),
        ({"name": "XL/2"}, {}, 8),
        ({"name": "XL/2"}, {"global_batch": 250}, 5),
        (
            {"name": "XL/8", "width": 2560, "heads": 20},
            {"global_batch": 8},
            2,
        ),  # On one GPU, 3.3 B parameters take 105 GB.
    ],
)
def test_a_trial_gets_the_gpus_that_it_can_keep_busy_and_fits_in(model, train, ranks):
    recipe = resolve(Site(), "dit-xl2-256", {"model": model, "train": train})
    assert fitting_ranks(recipe, task_of(recipe).likely_config(recipe, Path("none")), 8) == ranks


@pytest.mark.parametrize("verb", ["run", "train"])
def test_a_dry_run_needs_no_data_and_gives_hours_with_the_hosts_floor(dit, verb):
    said = dit.ok(verb, "dit-xl2-256", "--model.name=S/8", dry_run=True, ranks_per_node=2).err
    hours = 7e6 * (3e-3 + 12 * 3e-4) / 3600
    assert re.search(rf"On 2 x H100.* {hours:.1f} hours \({2 * hours:.1f} GPU-hours\) and \d GB.* The host sets", said)


@pytest.mark.parametrize(
    ("verb", "flag", "cause"),
    [
        ("run", "--sample.sampler=bogus", "no bogus sampler"),
        ("train", "--sample.count=5", "need --score-every"),
        ("train", "--init-from=missing.pt", "does not exist"),
        ("train", "--ranks-per-node=3", "does not divide among 3"),
        ("run", "--nodes=2", "needs --launcher"),
    ],
)
def test_a_dry_run_without_data_refuses_what_it_can(dit, verb, flag, cause):
    assert cause in dit.refuses(verb, "dit-xl2-256", "--model.name=S/8", flag, dry_run=True)
