import json
import os
import re
import shutil
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest
import yaml

from dit.models.config import PAPER_MODELS
from dit.weights.native import checkpoints
from tests.cluster.services import ROOT
from tests.cluster.support import SMALL_EVALUATION, assert_undisturbed, logged_step, training
from tests.support import checkpoint, command_line, losses, read_json, relative_error, write_sweep


def ray_job(*words):
    return subprocess.run(["ray", "job", *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def with_my_environment():
    names = ("DIT_SITE", "XDG_CACHE_HOME", "PYTHONPATH")
    return "--runtime-env-json", json.dumps(
        {"env_vars": {name: os.environ[name] for name in names if name in os.environ}}
    )


def test_the_third_command_runs_the_scaling_study(dit, source, tiny_vae, tmp_path):
    site = {"imagenet": str(source), "data": f"{tmp_path}/data", "runs": f"{tmp_path}/runs", "launcher": "slurm"}
    Path(os.environ["RAY_HEAD_SITE"]).write_text(yaml.safe_dump(site | {"encode": {"vae": str(tiny_vae)}}))
    smaller = {"encode.size": 64, "model.width": 48, "model.classes": 3, "train.steps": 2, "train.global_batch": 4}
    smaller |= {"sample.decoder": tiny_vae, "fid.reference_count": 4} | SMALL_EVALUATION | {"sample.shard_size": 4}
    planned = ray_job("submit", "--", "sweeps/scaling.yaml", "--dry-run").stdout
    assert set(re.findall(r"^train (\S+)", planned, re.MULTILINE)) == set(PAPER_MODELS)

    # Each trial starts three processes that import PyTorch, so only the study's corners are trained.
    corners, sweep = ["S/8", "S/2", "XL/2"], Path(shutil.copy(ROOT / "sweeps/scaling.yaml", tmp_path))
    sweep.write_text(re.sub(r"\[S/8.*\]", str(corners), sweep.read_text()))
    done = ray_job("submit", "--", sweep, *command_line(**smaller))
    assert done.returncode == 0, done.stdout
    statuses = {each["name"]: (each["state"], each["score"]["step"]) for each in dit.json("status", "runs/scaling")}
    assert statuses == dict.fromkeys(corners, ("done", 2))
    assert "Starting train XL/2" in next(line for line in done.stdout.splitlines() if "Starting train" in line)
    assert "Gflops of one forward pass" in Path("runs/scaling/report.html").read_text()
    assert not Path("runs/slurm").exists()


OUR_OWN_GROUP = """
def _process_group(self, join=Rank.process_group):
    import torch.distributed as dist
    assert not dist.is_initialized(), "Ray has made a group, which is bound to no device"
    return join(self)

Rank.process_group = _process_group
"""


def test_the_doctor_and_odd_paths_under_ray(site, command, source, tiny_vae, latents, checkout):
    with (checkout / "infra/launch/rank.py").open("a") as rank:
        rank.write(OUR_OWN_GROUP)
    Path("l'été $(x)").symlink_to(source)
    site(launcher="ray", ranks_per_node=2, runs="my runs é/")
    doctor = command("doctor")
    encode = command("encode", "l'été $(x)/", "it's out/", size=32, vae=tiny_vae, shard_size=12, ranks_per_node=1)
    assert "2 ranks agree" in doctor.stdout.read()
    assert (doctor.wait(), encode.wait()) == (0, 0)
    assert read_json("it's out/manifest.json") | {"code": 0} == read_json(latents / "manifest.json") | {"code": 0}


def test_a_lost_worker_and_a_stopped_job_both_resume_exactly(command, recipe, latents, checkout, on_two_ranks):
    flags = {"data": latents, "out": Path("run").absolute(), "steps": 300, "checkpoint_every": 300, "ranks_per_node": 2}
    job = uuid.uuid4().hex
    words = command_line("dit", "train", recipe, **flags)
    ray_job("submit", "--no-wait", "--submission-id", job, *with_my_environment(), "--", *words).check_returncode()
    try:
        training("run", 2)[1].kill()
        training("run", 2, restarts=1)
    finally:
        ray_job("stop", job)
        print(ray_job("logs", job).stdout)
    assert max(checkpoints(Path("run"))) == logged_step("run")
    assert not list(Path("run").glob(".lease-*"))

    resumed = command("train", recipe, launcher="ray", **flags)
    ranks = training("run", 2, restarts=2)
    shutil.rmtree(checkout / "pipeline/training")  # the workers have their own copy
    ranks[0].terminate()
    training("run", 2, restarts=3)
    Path("slow").unlink()
    assert resumed.wait() == 0
    assert_undisturbed("run", on_two_ranks)


def test_a_run_begun_under_slurm_finishes_under_ray_on_other_ranks(site, command, dit, recipe, latents):
    flags = {"data": latents, "precision": "fp32", "model.dropout": 0}
    dit.ok("train", recipe, out="undisturbed", **flags)
    dit.ok("train", recipe, out="run", steps=10, launcher="slurm", nodes=2, ranks_per_node=2, zero=3, **flags)
    assert read_json("run/manifest.json")["settings"]["ranks"] == 4
    assert command("train", recipe, out="run", launcher="ray", ranks_per_node=2, **flags).wait() == 0
    assert losses("run") == pytest.approx(losses("undisturbed"), rel=1e-5)
    for part, expected in checkpoint("undisturbed", 20).items():
        assert relative_error(checkpoint("run", 20)[part], expected) < 1e-4


def test_what_the_cluster_can_never_meet_fails_at_once(command, recipe, latents):
    refused = command("train", recipe, data=latents, out="run", launcher="ray", ranks_per_node=8)
    assert refused.wait() == 2
    assert "needs 8 ranks, each with 1 CPUs, but the Ray cluster has room for 4" in refused.log.read_text()


def test_workers_use_s3_with_credentials_of_their_own_and_fail_at_once_without(command, store, bucket, trained):
    flags = {"count": 2, "steps": 2, "launcher": "ray"}
    refused = command("sample", trained, bucket / "samples", **flags)
    assert (refused.wait(), "set them before `make ray-up`" in refused.log.read_text()) == (2, True)
    environment = ("--runtime-env-json", json.dumps({"env_vars": store.environment}))
    done = ray_job("submit", *environment, "--", *command_line("dit", "sample", trained, bucket / "samples", **flags))
    assert (bucket / "samples/manifest.json").is_file(), done.stdout


def test_a_head_that_has_gone_is_an_error_and_not_a_wait(command, recipe, latents, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    refused = command("train", recipe, data=latents, out="run", launcher="ray")
    assert (refused.wait(), "No Ray head answers" in refused.log.read_text()) == (2, True)


def test_a_working_dir_is_never_written_to(recipe, latents, tmp_path):
    Path("upload").mkdir()
    sweep = write_sweep(recipe, latents).rename("upload/sweep.yaml")
    sweep.write_text("#!/usr/bin/env -S dit sweep\r\n" + sweep.read_text())
    sweep.chmod(0o755)
    submit = ("submit", *with_my_environment(), "--working-dir", "upload", "--", "./sweep.yaml")
    assert "which Ray deletes" in ray_job(*submit).stdout
    done = ray_job(*submit, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stdout
    assert list(Path("out").glob("sweep/samples/*/scores/*.json"))


def test_the_head_listens_only_on_loopback():
    assert "already running" in subprocess.run(["make", "-C", ROOT, "ray-up"], capture_output=True, text=True).stderr
    record = read_json(*Path.home().glob(".local/state/dit-suite/ray-head-*.json"))
    daemons = psutil.Process(record["pid"]).children()
    listening = [c.laddr.ip for daemon in daemons for c in daemon.net_connections() if c.status == "LISTEN"]
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
