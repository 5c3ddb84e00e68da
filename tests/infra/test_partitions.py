"""Requests for kinds of cluster that the test cluster is not, from what their sinfo and scontrol print."""

import os

import pytest

from infra.errors import UserError
from infra.launch.placement import Placement
from infra.launch.slurm import partitions, this_job

NODES = """\
gpu*|v1|40|384000|gpu:v100-32:8(S:0-1)|volta,ib|1-00:00:00
gpu*|h1|64|1000000|gpu:h100-80:4(S:0,1),shard:16|hopper,ib|1-00:00:00
gpu*|h2|64|1000000|gpu:h100-80:4(S:0,1)|hopper,ib|1-00:00:00
gpu*|r1|32|200000|gpu:4090:2,gpu:a40:2|(null)|1-00:00:00
cpu|c1|64|256000|(null)|(null)|infinite
plain|p1|8|1|gpu:2|(null)|infinite"""


@pytest.fixture
def asked(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)

    def ask(options, ranks=None, partition="DefMemPerNode=UNLIMITED", config="DefMemPerNode = UNLIMITED", **placed):
        answers = {"--all": NODES, "partition": partition, "config": config}
        monkeypatch.setattr(partitions, "ask", lambda *words: next(answers[x] for x in words if x in answers))
        request = partitions.resolve(Placement(sbatch_options=options, **placed))
        return request.sbatch_options(request.nodes, ranks or request.ranks_per_node)

    return ask


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("v100-32", "v100-32:8"),
        ("h100-80", "h100-80:4"),
        ("h100-80:8", "h100-80:4"),
        ("4090", "4090:2"),
        ("4090:1", "4090:2"),
        ("4", "8"),
    ],
)
def test_a_type_of_gpu_keeps_its_digits_and_gets_the_count_of_its_own_nodes(asked, given, expected):
    assert asked({"gpus-per-node": given})["gpus-per-node"] == expected


@pytest.mark.parametrize(("constraint", "gpus"), [("hopper", "4"), ("hopper&ib", "4"), ("hopper|volta", "8")])
def test_a_constraint_chooses_the_nodes_that_count(asked, constraint, gpus):
    assert asked({"constraint": constraint})["gpus-per-node"] == gpus


@pytest.mark.parametrize(
    ("options", "placed", "message"),
    [
        ({"gpus-per-node": "h100"}, {}, "Its types are: 4090, a40, h100-80, v100-32"),
        ({"gpus-per-node": "3090"}, {}, "Its types are"),
        ({"gpus-per-node": "h100-80"}, {"ranks_per_node": 8}, "over 4 GPUs"),
        ({"gpus-per-node": "h100-80"}, {"nodes": 3}, "has 2"),
        ({"clusters": "other"}, {}, "SLURM_CLUSTERS"),
    ],
)
def test_what_no_node_has_is_refused(asked, options, placed, message):
    with pytest.raises(UserError, match=message):
        asked(options, **placed)


def test_a_job_asks_for_its_share_of_the_memory_only_where_nobody_else_has_said(asked, monkeypatch):
    h100 = {"gpus-per-node": "h100-80"}
    assert [asked(h100, ranks)["mem"] for ranks in (1, 4)] == ["225000", "900000"]
    assert asked({"partition": "cpu"})["mem"] == "28800"  # 8 of 64 CPUs
    assert "mem" not in asked({"partition": "plain"})  # its memory is not configured
    assert "mem" not in asked(h100, partition="DefMemPerCPU=4000")
    assert "mem" not in asked(h100, partition="JobDefaults=DefMemPerGPU=64000")
    assert "mem" not in asked(h100, config="DefMemPerCPU            = 1000")
    assert "mem" not in asked(h100 | {"exclusive": True})
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "1G")
    assert asked(h100)["mem"] == "1G"
    assert "mem" not in asked(h100 | {"mem-per-gpu": "64G"})


@pytest.mark.parametrize(
    ("step", "expected"), [(None, True), ("-5", True), ("4294967291", True), ("0", False), ("4294967290", False)]
)
def test_a_batch_script_is_told_from_a_step_and_from_sallocs_shell_in_every_slurm(monkeypatch, step, expected):
    monkeypatch.setenv("SLURMD_NODENAME", "node")
    monkeypatch.setenv("SLURM_STEP_ID", step) if step else monkeypatch.delenv("SLURM_STEP_ID", raising=False)
    assert this_job.is_batch_step() == expected
