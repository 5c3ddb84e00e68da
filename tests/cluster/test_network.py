"""Slurm's own messages stay on loopback. The ranks' collectives cross a link of limited rate between two namespaces."""

from pathlib import Path

import pytest

from benchmarks.link import link
from dit.weights.native import checkpoints
from tests.cluster.support import assert_undisturbed, eventually, logged_step, training

AT_ITS_OWN_END = """
def _store_and_move(self, store=Rank._store):
    import os
    opened = store(self)
    with open("/run/netns/" + {ends!r}[self.index]) as namespace:
        os.setns(namespace, os.CLONE_NEWNET)
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    return opened

Rank._store = _store_and_move
"""


@pytest.fixture
def wire(checkout):
    with link() as made:
        made.limit(10e6)
        with (checkout / "infra/launch/rank.py").open("a") as rank:
            rank.write(AT_ITS_OWN_END.format(ends=made.ends))
        yield made


def test_a_run_whose_link_is_cut_is_requeued_and_ends_with_the_undisturbed_weights(
    site, command, recipe, latents, wire, on_two_ranks
):
    site(launcher="slurm", ranks_per_node=1, stall_minutes=0.5)
    waiting = command("train", recipe, data=latents, out="run", nodes=2, steps=300, checkpoint_every=10)
    training("run", 2)
    eventually(lambda: checkpoints(Path("run")) and logged_step("run") % 10)
    wire.switch(on=False)
    eventually(lambda: "Requeueing after a fault" in waiting.log.read_text())
    wire.switch(on=True)
    Path("slow").unlink()
    assert waiting.wait() == 0
    assert "Resuming from step" in waiting.log.read_text()
    assert_undisturbed("run", on_two_ranks)
    assert wire.bytes_sent() > 300 * 4 * 50_000  # The model has more parameters than that.


def test_the_doctor_measures_the_link_and_advises_against_a_second_node(site, command, recipe, wire):
    wire.limit(2e6)
    site(launcher="slurm", ranks_per_node=1)
    Path("wide.yaml").write_text(f"base: {recipe}\nmodel: {{width: 768, heads: 12}}")
    found = command("doctor", "wide.yaml", nodes=2).stdout.read()
    assert "use 1 for this recipe. 2 would be 0.0 times as fast as one" in found
