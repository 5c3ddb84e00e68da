"""Submitting."""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from infra.storage import lease
from infra.storage.files import remove_tree
from pipeline.sources.source import DATA
from tests.cluster.services import ROOT, output_of
from tests.cluster.support import SMALL_EVALUATION, described, eventually, final_state, submitted
from tests.support import TINY_RECIPE, TINY_TEXT_RECIPE, assert_same_state, command_line, losses, read_json, write_sweep


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"slurm": {"partition": "gpus"}},
            "no partition `gpus`. Set `slurm.partition` in the site file",
        ),
        ({"nodes": 3}, "partition gpu has 2"),
        ({"ranks_per_node": 64}, "over 32 GPUs"),
        ({"slurm": {"time_limit": "3-0"}}, "allows 2,880 minutes"),
        ({"slurm": {"options": {"constraint": "h100"}}}, "Invalid feature"),
    ],
)
def test_what_slurm_could_never_run_is_refused_at_submission(site, dit, recipe, latents, settings, message):
    site(**{"launcher": "slurm", "ranks_per_node": 1} | settings)
    assert message in dit.refuses("train", recipe, data=latents, out="run")
    assert not Path("run").exists()


def test_a_second_submission_joins_the_first_or_is_refused(site, dit, recipe, latents):
    options = {"begin": "now+3600", "comment": "it's mine"}
    site(launcher="slurm", nodes=2, ranks_per_node=4, slurm={"time_limit": "1:30:00", "options": options})
    flags = {"data": latents, "out": "run", "detach": True}
    (job,) = submitted(dit.ok("train", recipe, **flags).err)
    asked = {"TresPerNode": "gres:gpu:4", "TimeLimit": "01:30:00", "NumCPUs": "64", "Comment": "it's"}
    assert asked.items() <= described(job).items()
    assert f"Job {job} is already queued" in dit.ok("train", recipe, **flags).err
    assert f"scancel {job}" in dit.refuses("train", recipe, seed=1, **flags)
    held = output_of("sbatch", "--parsable", "--hold", ROOT / "jobs/train_xl2.sh")
    queued = {each["slurm_job"] for each in dit.json("status") if each["state"] == "queued"}
    assert {job, held} <= queued
    with lease.hold(Path("busy")):
        assert "in use by a running job" in dit.refuses("train", recipe, **flags | {"out": "busy"})


def test_a_recipe_is_a_chain_that_outlives_its_command(site, command, dit, recipe, source, tiny_vae, trained):
    site(launcher="slurm", runs="it's my runs é", ranks_per_node=1, encode={"vae": str(tiny_vae), "shard_size": 12})
    flags = {"source": source, "train.score_every": 10} | SMALL_EVALUATION
    login_shell = command("run", recipe, **flags)
    eventually(lambda: "Waiting" in login_shell.log.read_text())
    login_shell.kill()
    jobs, out = submitted(login_shell.log.read_text()), Path("it's my runs é/tiny")
    assert [final_state(job) for job in jobs] == ["COMPLETED"] * 4
    eventually(lambda: len(list(out.glob("samples/*/scores/*.json"))) == 2 and (out / "report.html").exists())
    assert_same_state(out / "run", trained, 20)
    assert dit.json("run", recipe, **flags) == read_json(*out.glob("samples/step-00000020/scores/*.json"))


def test_the_doctor_examines_every_node_and_a_missing_weight_stops_a_submission(site, dit, source):
    site(launcher="slurm", nodes=2, ranks_per_node=1, imagenet=str(source), runs="my runs é", scratch="node")
    found = dit.ok("doctor", "quickstart").out
    assert "2 ranks agree" in found
    assert [found.count(words) for words in ("shared and writable", "dinov2-small", "FAILED")] == [2, 3, 0]
    error = dit.refuses("encode", size=32, vae="nobody/nothing")
    assert "dit fetch" in error
    assert not submitted(error)


def test_the_short_scripts_equal_local_commands(site, dit, source, tiny_vae, latents, trained):
    site(ranks_per_node=1)

    def sbatch(script, *arguments, nodes=1, **flags):
        words = command_line(*arguments, **flags)
        job = output_of("sbatch", "--parsable", f"--nodes={nodes}", ROOT / "jobs" / script, *words)
        return final_state(job), Path(f"slurm-{job}.out").read_text()

    assert sbatch("encode.sh", source, "latents", size=32, vae=tiny_vae, shard_size=12, nodes=2)[0] == "COMPLETED"
    assert read_json("latents/manifest.json") == read_json(latents / "manifest.json")
    assert sbatch("sample.sh", trained, "samples", count=4, steps=2)[0] == "COMPLETED"
    _, log = sbatch("fid.sh", "samples", source, features="dinov2-small", json=True)
    printed = json.loads(next(line for line in log.splitlines() if line.startswith("{")))
    assert printed == dit.json("fid", "samples", source, features="dinov2-small")
    state, log = sbatch("sample.sh", "nowhere", "other")
    assert (state, "nowhere does not exist" in log) == ("FAILED", True)


def test_a_sweep_goes_on_past_a_failed_trial_and_then_does_only_what_is_missing(site, dit, recipe, latents):
    site(launcher="slurm", nodes=2, ranks_per_node=1)
    sweep = write_sweep(recipe, latents, trials=[{"train.seed": 1}, {"name": "odd", "train.global_batch": 7}])
    log = dit.refuses("sweep", sweep)
    assert "train odd: The global batch, 7, does not divide" in log.splitlines()[-1]
    assert "an array of 2" in log
    statuses = dit.json("status", "runs/sweep")
    assert [(each["state"], bool(each["score"])) for each in statuses] == [("done", True), ("not started", False)]
    content = yaml.safe_load(sweep.read_text())
    sweep.write_text(yaml.safe_dump(content | {"trials": content["trials"][:1]}))
    assert not submitted(dit.ok("sweep", sweep).err)


def test_a_small_trial_takes_one_gpu_of_its_node_and_tokenizing_takes_none(site, dit, recipe, latents):
    site(launcher="slurm", slurm={"options": {"mem-per-gpu": "2G"}})
    sweep = write_sweep(recipe, latents, trials={"train.seed": [1, 2]})
    first, *others = submitted(dit.ok("sweep", sweep, detach=True).err)
    (tokenizing,) = submitted(dit.ok("tokenize", "embedded:prose", "tokens", tokenizer="embedded:prose-bpe").err)
    assert (described(first)["TresPerNode"].endswith("gpu:1"), "TresPerNode" in described(tokenizing)) == (True, False)
    assert final_state(first) == "COMPLETED"
    output_of("scancel", *others)


def test_text_goes_through_slurm_and_s3(site, dit, bucket):
    site(launcher="slurm", nodes=2, ranks_per_node=1, scratch="node", data=f"{bucket}/data", runs=f"{bucket}/runs")
    (bucket / "prose.jsonl.xz").write_bytes((DATA / "prose.jsonl.xz").read_bytes())
    Path("site.yaml").write_text(f"{Path('site.yaml').read_text()}openwebtext: {bucket}/prose.jsonl.xz\n")
    output_of("make", "-C", ROOT, "tokenize", "ARGS=--tokenizer embedded:prose-bpe --launcher local")
    small = {f"langdit.{name}": value for name, value in TINY_TEXT_RECIPE["langdit"].items()}
    small |= {"langdit.vocabulary": 2048, "sample.count": 4, "sample.steps": 2, "genppl.scorer": "distilgpt2"}
    words = command_line(**small, steps=4, global_batch=4, score_every=4, tokenizer="embedded:prose-bpe")
    assert final_state(output_of("sbatch", "--parsable", ROOT / "jobs/train_langdit.sh", *words)) == "COMPLETED"
    eventually(lambda: dit.json("status")[0]["score"])
    run, data = bucket / "runs/langdit-owt/run", bucket / "data/openwebtext-prose-bpe"
    job = output_of("sbatch", "--parsable", "--nodes=2", f"--wrap=exec dit nll {run} {data} --steps 2 --count 5 --json")
    assert final_state(job) == "COMPLETED"
    two_nodes = json.loads(
        next(line for line in Path(f"slurm-{job}.out").read_text().splitlines() if line.startswith("{"))
    )
    remove_tree(run / "scores")
    assert dit.json("nll", run, data, steps=2, count=5, launcher="local")["nll"] == pytest.approx(
        two_nodes["nll"], rel=1e-4
    )


CAPTURE_FAILS_ON_RANK_1 = """
def _capture(*_, **__):
    import torch.distributed as dist
    if dist.get_rank() == 1:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
    return _[0]

torch.cuda.make_graphed_callables = _capture
Hardware.here = classmethod(lambda cls: cls("cuda", 80 * 10**9, True))
"""


def test_slurm_26_05s_batch_script_trains_on_its_own_nodes_past_a_failed_capture(site, latents, checkout, on_two_ranks):
    site(ranks_per_node=1)
    with (checkout / "infra/devices.py").open("a") as devices:
        devices.write(CAPTURE_FAILS_ON_RANK_1)
    Path("slow").unlink()
    model = {f"model.{name}": value for name, value in TINY_RECIPE["model"].items()}
    precision = read_json(on_two_ranks / "manifest.json")["settings"]["train"]["precision"]
    words = command_line("--no-compile", **model, **TINY_RECIPE["train"], size=32, data=latents, precision=precision)
    script = (
        (ROOT / "jobs/train_xl2.sh")
        .read_text()
        .replace("exec dit", "export SLURM_STEP_ID=-5 SLURM_STEPID=-5\nexec dit")
    )
    Path("train.sh").write_text(script)
    job = output_of("sbatch", "--parsable", "train.sh", *words, "--out=run")
    assert (final_state(job), described(job)["Restarts"]) == ("COMPLETED", "0")
    log = Path(f"slurm-{job}.out").read_text()
    assert (submitted(log), "on rank 1, capturing the CUDA graphs failed" in log) == ([], True)
    assert losses("run") == losses(on_two_ranks)[:20]


def test_sbatch_reaches_the_cluster_that_is_watched(site, dit, recipe, latents, monkeypatch):
    site(launcher="slurm", ranks_per_node=1, slurm={"options": {"begin": "now+3600"}})
    Path("sbatch").write_text(f'#!/bin/sh\nenv >"{Path.cwd()}/seen"\nexec {shutil.which("sbatch")} "$@"\n')
    Path("sbatch").chmod(0o755)
    chosen = {"SLURM_CLUSTERS": "test", "SLURM_CONF_SERVER": "127.0.0.1:16817"}
    with monkeypatch.context() as patch:
        for name, value in (chosen | {"SLURM_MEM_PER_CPU": "1", "PATH": f"{Path.cwd()}:{os.environ['PATH']}"}).items():
            patch.setenv(name, value)
        (job,) = submitted(dit.ok("train", recipe, data=latents, out="run", detach=True).err)
        assert f"Job {job} is already queued" in dit.ok("train", recipe, data=latents, out="run", detach=True).err
    seen = Path("seen").read_text().splitlines()
    assert {f"{name}={value}" for name, value in chosen.items()} <= set(seen)
    assert "SLURM_MEM_PER_CPU=1" not in seen


def test_every_script_asks_for_memory_and_sbatchs_own_option_wins():
    for script in sorted((ROOT / "jobs").glob("*.sh")):
        assert described(output_of("sbatch", "--parsable", "--hold", script))["MemPerTres"] == "gres:gpu:30720"
    job = described(output_of("sbatch", "--parsable", "--hold", "--mem-per-gpu=2G", script))
    assert job["MemPerTres"] == "gres:gpu:2048"
