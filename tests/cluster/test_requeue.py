"""A run that nobody watches."""

import shlex
import shutil
import signal
from pathlib import Path

from dit.weights.native import checkpoints
from tests.cluster.services import ROOT, output_of
from tests.cluster.support import (
    SMALL_EVALUATION,
    assert_undisturbed,
    described,
    eventually,
    final_state,
    logged_step,
    submitted,
    training,
)
from tests.support import TINY_RECIPE, assert_same_state, command_line, flip_byte, read_json, write_sweep

BROKEN_ON_THE_FIRST_NODE = """
def _check(self, step, check=Monitor.check):
    import os, pathlib
    node, bad = os.environ["SLURMD_NODENAME"], pathlib.Path("bad-node")
    if not bad.exists():
        bad.write_text(node)
    if bad.read_text() == node:
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    check(self, step)

Monitor.check = _check
"""
LONG = {"steps": 300, "checkpoint_every": 300}


def test_the_first_two_commands_survive_five_requeues_and_a_pull(site, source, tiny_vae, checkout, on_two_ranks):
    encode = {"size": 32, "vae": str(tiny_vae), "shard_size": 12}
    folders = {"imagenet": str(source), "data": f"{Path.cwd()}/data", "runs": f"{Path.cwd()}/runs"}
    site(launcher="slurm", ranks_per_node=1, nodes=2, encode=encode, **folders)
    output_of("make", "-C", ROOT, "encode-latents")
    assert len(list(Path("runs/slurm").glob("encode-*/*_log.out"))) == 2  # an array
    model = {f"model.{name}": value for name, value in TINY_RECIPE["model"].items()}
    smaller = command_line(**model, **TINY_RECIPE["train"] | LONG, size=32)
    # Beside another test, starting on two nodes can take all of a one-minute limit.
    job = output_of("sbatch", "--parsable", "--time=2", ROOT / "jobs/train_xl2.sh", *smaller)
    run = Path("runs/dit-xl2-256/run")

    ranks = training(run, 2)
    assert {rank.environ()["SLURMD_NODENAME"] for rank in ranks.values()} == {"127.0.0.1", "127.0.0.2"}
    (checkout / "pipeline/__init__.py").write_text("raise SystemExit('this is the pulled code')")
    Path("site.yaml").write_text("nonsense: true")
    eventually(lambda: described(job)["Restarts"] == "1")  # by its time limit
    assert max(checkpoints(run)) == logged_step(run)
    output_of("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    disturbances = [
        lambda ranks: ranks[1].send_signal(signal.SIGUSR2),
        lambda ranks: ranks[1].kill(),
        lambda ranks: output_of("scontrol", "requeue", job),
        lambda ranks: output_of("scancel", "--batch", "--signal=TERM", job),
    ]
    for restarts, disturb in enumerate(disturbances, start=1):
        disturb(training(run, 2, restarts))
    training(run, 2, restarts=5)
    Path("slow").unlink()

    assert (final_state(job), described(job)["Restarts"]) == ("COMPLETED", "5")
    assert_undisturbed(run, on_two_ranks)
    log = Path(f"slurm-{job}.out").read_text()
    assert ("of the time limit is left" in log, log.count("on request"), log.count("after a fault")) == (True, 4, 1)
    assert {"zero": 1, "steps": 300}.items() <= read_json(run / "manifest.json")["settings"]["train"].items()
    assert not list(Path().glob("*.frozen"))


def test_a_hung_rank_and_slurms_own_timeout_requeue_a_submitted_job(
    site, command, recipe, latents, checkout, on_two_ranks
):
    site(launcher="slurm", ranks_per_node=1, stall_minutes=0.5)
    waiting = command("train", recipe, data=latents, out="run", nodes=2, **LONG)
    training("run", 2)[1].suspend()
    shutil.rmtree(checkout / "pipeline/training")
    training("run", 2, restarts=1)
    (job,) = submitted(waiting.log.read_text())
    output_of("scontrol", "update", f"JobId={job}", "EndTime=now+1")  # behind the job's back
    training("run", 2, restarts=2)
    output_of("scancel", "--batch", "--signal=TERM", job)
    training("run", 2, restarts=3)
    Path("slow").unlink()
    assert waiting.wait() == 0
    assert "DUE TO TIME LIMIT" in waiting.log.read_text()
    assert_undisturbed("run", on_two_ranks)


def test_every_kind_of_preemption_saves_and_requeues(site, command, dit, recipe, latents, trained, checkout):
    kinds, flags = ("requeued", "evicted", "warned"), {"data": latents, "steps": 300, "checkpoint_every": 300}
    waiting = {}
    for kind in kinds:
        site(launcher="slurm", slurm={"partition": kind}, cpus_per_rank=2)
        waiting[kind] = command("train", recipe, out=kind, **flags)
        training(kind, 1)
    site(launcher="slurm", slurm={"partition": "evicted"}, cpus_per_rank=1, ranks_per_node=2)
    sampling = {"count": 40, "steps": 1000, "shard_size": 4}
    sweep = command(
        "sweep", write_sweep(recipe, latents, runs=str(trained), sample=sampling), **{"fid.reference_count": 4}
    )
    eventually(lambda: list(Path("runs/sweep").glob("*/samples/*/pieces")))
    output_of("sbatch", "--partition=urgent", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true")
    for kind in kinds:
        eventually(lambda kind=kind: checkpoints(Path(kind)))
    Path("slow").unlink()
    dit.ok("train", recipe, out="undisturbed", launcher="local", ranks_per_node=1, **flags)
    for kind in kinds:
        assert waiting[kind].wait() == 0
        assert read_json(f"{kind}/state.json")["restarts"] >= 1
        assert_same_state(kind, "undisturbed", 300)
    # The cluster sends the job's own signal when the grace time starts, and TERM only at its end.
    assert "DUE TO PREEMPTION" not in waiting["warned"].log.read_text()
    assert sweep.wait() == 0  # so the score outlived the eviction of the array before it
    assert "starts again" in sweep.log.read_text()


def test_a_cancelled_job_saves_stays_cancelled_and_takes_its_dependants(
    site, command, recipe, latents, source, tiny_vae, checkout
):
    site(launcher="slurm", ranks_per_node=1, encode={"vae": str(tiny_vae), "shard_size": 12})
    flags = {"source": source, "data": latents, "out": "out", "train.steps": 10**6, "train.checkpoint_every": 10**6}
    waiting = command("run", recipe, **flags, **SMALL_EVALUATION)
    training("out/run", 1)
    jobs = submitted(waiting.log.read_text())
    output_of("scancel", jobs[0])
    assert [final_state(job) for job in jobs] == ["CANCELLED"] * 3
    assert max(checkpoints(Path("out/run"))) == logged_step("out/run")
    assert waiting.wait() == 1
    assert "ended without a result (CANCELLED" in waiting.log.read_text()


def test_a_users_error_is_not_requeued_and_leaves_no_dependant(site, dit, recipe, latents, source, tiny_vae):
    site(launcher="slurm", ranks_per_node=1, encode={"vae": str(tiny_vae), "shard_size": 12})
    shutil.copytree(latents, "data")
    flip_byte("data/shard-00001.tar", 1800)
    Path("data/manifest.json").touch()  # A shard that is newer than its manifest would be refused before submission.
    log = dit.refuses("run", recipe, source=source, data="data", out="out", **SMALL_EVALUATION)
    assert "shard-00001.tar does not match" in log.splitlines()[-1]
    jobs = submitted(log)
    assert [final_state(job) for job in jobs] == ["FAILED", "CANCELLED", "CANCELLED"]
    assert described(jobs[0])["Restarts"] == "0"


def test_faults_that_make_no_progress_end_the_requeues(site, dit, recipe, latents):
    site(launcher="slurm", ranks_per_node=1, fruitless_restarts=1)
    log = dit.exits(1, "train", recipe, data=latents, out="run", learning_rate=1e30, steps=99, checkpoint_every=99).err
    assert "not been finite" in log.splitlines()[-1]
    assert described(*submitted(log))["Restarts"] == "1"
    assert dit.json("status", "run")[0]["state"] == "failed"


def test_a_node_whose_gpu_fails_is_avoided(site, recipe, latents, checkout, trained, command):
    with (checkout / "pipeline/training/monitor.py").open("a") as monitor:
        monitor.write(BROKEN_ON_THE_FIRST_NODE)
    Path("slow").unlink()
    site(launcher="slurm", ranks_per_node=1)
    waiting = command("train", recipe, data=latents, out="run")
    assert waiting.wait() == 0
    job = described(*submitted(waiting.log.read_text()))
    assert (job["Restarts"], job["ExcNodeList"]) == ("1", Path("bad-node").read_text())
    assert_same_state("run", trained, 20)


def test_a_job_that_may_not_be_requeued_saves_and_frees_its_nodes(site, recipe, latents, checkout):
    site(ranks_per_node=1)
    words = shlex.join(command_line("dit", "train", recipe, data=latents, out="run", launcher="slurm", **LONG))
    job = output_of("sbatch", "--parsable", f"--wrap=exec {words}")
    training("run", 1)
    output_of("scancel", "--signal=TERM", job)  # as a preemption warns a job that names no signal
    assert (final_state(job), described(job)["Restarts"]) == ("FAILED", "0")
    assert max(checkpoints(Path("run"))) == logged_step("run")
    log = Path(f"slurm-{job}.out").read_text()
    assert ("submitted without --requeue" in log, "Slurm may not requeue this job" in log) == (True, True)
