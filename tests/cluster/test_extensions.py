"""The examples' files reach the ranks, although they are gone before the job starts."""

import shutil
from pathlib import Path

import pytest
import yaml

from tests.cluster.services import ROOT
from tests.cluster.support import eventually
from tests.pipeline.test_extensions import ALL_THREE
from tests.support import TINY_RECIPE, assert_same_state, read_shards


@pytest.mark.parametrize("launcher", ["slurm", "ray"])
def test_extensions_train_on_two_ranks_and_sample(site, dit, command, latents, launcher):
    site()
    Path(shutil.copytree(ROOT / "examples", "idea"), "all.yaml").write_text(yaml.safe_dump(TINY_RECIPE | ALL_THREE))
    train, sampling = ("train", "idea/all.yaml", "--data", latents), {"count": 2, "steps": 2}
    dit.ok(*train, out="local", ranks_per_node=2)
    ranks = {"nodes": 2, "ranks_per_node": 1} if launcher == "slurm" else {"ranks_per_node": 2}
    job = command(*train, out="run", launcher=launcher, **ranks)
    eventually(lambda: "Training " in job.log.read_text() or job.poll() is not None)
    shutil.rmtree("idea")
    assert job.wait() == 0
    assert_same_state("run", "local", 6)
    assert command("sample", "run", "there", launcher=launcher, ranks_per_node=1, **sampling).wait() == 0
    dit.ok("sample", "local", "here", **sampling)
    assert (read_shards("there")[1]["png"] == read_shards("here")[1]["png"]).all()
