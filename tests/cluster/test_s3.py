import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import pytest

from dit.weights.native import checkpoints
from infra.storage import lease
from infra.storage.files import atomic, remove_partials, remove_tree, sha256_of, statuses_in, write_bytes
from infra.telemetry.metrics import read_metrics
from pipeline.sources.opening import open_source
from tests.cluster.services import S3_KEYS
from tests.cluster.support import SMALL_EVALUATION, eventually
from tests.infra.leases import assert_one_successor
from tests.support import losses, read_json, write_class_folders


def upload(folder, to):
    for file in filter(Path.is_file, Path(folder).rglob("*")):
        (to / str(file.relative_to(folder))).write_bytes(file.read_bytes())
    return to


def download(folder, to):
    for name in folder.listing(deep=True):
        write_bytes(Path(to, name), (folder / name).read_bytes())
    return Path(to)


def assert_same_files(folder, other):
    names = [file["name"] for file in read_json(Path(other, "manifest.json"))["files"]]
    assert [sha256_of(folder / name) for name in names] == [sha256_of(Path(other, name)) for name in names]


def test_paths_answer_as_they_do_on_a_disk(bucket, tmp_path):
    names = ["a/1.json", "a/b/2.json", "a/b/.3.json", "ab/4.txt", "a b+é%41/5.json", "6.json"]
    for name in names:
        write_bytes(tmp_path / "disk" / name, name.encode())
    disk, s3 = tmp_path / "disk", upload("disk", bucket / "top [1]")
    for pattern in ("*", "*.json", "a/*", "a*/[0-9].json", "a/*/[!.]*.json", "a/1.json", "none/*"):
        found = [{str(path).removeprefix(str(root)) for path in root.glob(pattern)} for root in (disk, s3)]
        assert found[0] == found[1], pattern
    for name in ("a", "a/b", "a/1", *names):
        here, there = ((path.exists(), path.is_file(), path.is_dir()) for path in (disk / name, s3 / name))
        assert here == there, name
    assert {name: status.st_size for name, status in statuses_in(s3).items()} == {"6.json": 6}
    remove_tree(s3 / "a")
    assert sorted(s3.listing(deep=True)) == sorted(names[3:])


def test_long_listings_are_paged_and_large_files_go_in_parts(bucket):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: (bucket / f"many/{number}").write_bytes(b"x"), range(1100)))
    assert len(statuses_in(bucket / "many")) == 1100
    with atomic(bucket / "large") as file:
        file.write_bytes(os.urandom(20 * 2**20))
        expected = sha256_of(file)
    s3 = boto3.client("s3")
    assert s3.head_object(Bucket=bucket.bucket, Key="large")["ETag"].endswith('-3"')
    assert sha256_of(bucket / "large") == expected
    for key in ("run/killed", "run/samples/live"):
        s3.create_multipart_upload(Bucket=bucket.bucket, Key=key)
    remove_partials(bucket / "run", spare=lambda name: name.startswith("samples/"))
    assert [each["Key"] for each in s3.list_multipart_uploads(Bucket=bucket.bucket)["Uploads"]] == ["run/samples/live"]


def test_a_source_lists_as_it_does_on_a_disk(bucket, tmp_path):
    folder = write_class_folders(tmp_path / "source", classes=2, per_class=2)
    for name in ("class0-b/x.png", "class0/deep/y.png", "class0/deep.png", "class1/.hidden.png", "class1/no-suffix"):
        write_bytes(folder / name, (folder / "class0/c0_00.png").read_bytes())
    (folder / "class1/notes.txt").write_text("not an image")
    remote = upload(folder, bucket / "source")
    boto3.client("s3").put_object(Bucket=bucket.bucket, Key="source/empty/")
    on_disk, on_s3 = open_source(folder), open_source(remote)
    assert [entry[:3] for entry in on_s3.entries] == [entry[:3] for entry in on_disk.entries]
    assert on_s3.classes == on_disk.classes == ["class0", "class0-b", "class1"]


def test_the_lease_has_one_winner_and_a_heartbeat(bucket, monkeypatch):
    monkeypatch.setattr(lease, "TIMEOUT_SECONDS", 5)
    monkeypatch.setattr(lease, "_machine", lambda: os.urandom(8).hex())  # every contender is on another host
    assert_one_successor(bucket / "run", contenders=4)


def test_the_whole_pipeline_runs_on_s3_through_a_kill_and_a_restart_of_the_store(
    site, command, dit, store, bucket, recipe, source, tiny_vae, checkout
):
    flags = {"encode.vae": tiny_vae, "encode.shard_size": 12, "train.steps": 200, "train.checkpoint_every": 10}
    flags |= {"train.snapshot_every": 100, "sample.npz": True} | SMALL_EVALUATION
    expected = dit.json("run", recipe, source=source, out="local", **flags)
    site(imagenet=str(upload(source, bucket / "images")), data=f"{bucket}/data/", runs=f"{bucket}/runs", scratch="node")
    run = bucket / "runs/tiny/run"
    first = command("run", recipe, **flags)
    eventually(lambda: checkpoints(run))
    first.kill()
    second = command("run", recipe, json=True, **flags)
    saved = max(checkpoints(run))
    eventually(lambda: max(checkpoints(run)) > saved + 10)
    assert dit.json("status")[0]["state"] == "running"
    store.stop()
    time.sleep(10)  # longer than boto3 tries, and long enough for a checkpoint to fall due
    store.start()
    Path("slow").unlink()
    assert second.wait() == 0

    assert [row["loss"] for row in read_metrics(run)] == losses("local/run")
    copy = download(bucket / "runs/tiny", "copy")
    assert_same_files(copy / "run/checkpoints/step-00000200", "local/run/checkpoints/step-00000200")
    assert_same_files(copy / "samples/step-00000200", "local/samples/step-00000200")
    assert_same_files(download(bucket / "data/imagenet-32", "latents"), "local/latents")
    assert sorted(checkpoints(run)) == [100, 190, 200]
    score = read_json(*copy.glob("samples/*/scores/*"))
    assert score["fd_dinov2_small"] == pytest.approx(expected["fd_dinov2_small"])
    from_npz = dit.json("fid", f"{bucket}/runs/tiny/samples/step-00000200/samples.npz", source, features="dinov2-small")
    assert from_npz["fd_dinov2_small"] == pytest.approx(expected["fd_dinov2_small"])
    assert (copy / "report.html").exists()
    staged = {file.name for file in Path("node").glob("*/*") if not file.suffix}
    assert staged == {file["sha256"] for file in read_json("latents/manifest.json")["files"][:3]}


def test_slurm_jobs_use_s3_and_write_no_credential(site, dit, bucket, recipe, latents, on_two_ranks):
    site(launcher="slurm", nodes=2, ranks_per_node=1, scratch="node")
    data = upload(latents, bucket / "latents")
    for steps in (5, 10):
        dit.ok("train", recipe, data=data, out=bucket / "run", steps=steps)
    assert [row["loss"] for row in read_metrics(bucket / "run")] == losses(on_two_ranks)[:10]
    download(bucket / "run", "copy")
    for file in filter(Path.is_file, Path().rglob("*")):
        assert S3_KEYS["AWS_SECRET_ACCESS_KEY"].encode() not in file.read_bytes(), file


@pytest.mark.parametrize(
    ("variables", "out", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "{bucket}/run", "is refused (SignatureDoesNotMatch). Check AWS_"),
        ({}, "s3://no-such-bucket/run", "There is no bucket `no-such-bucket`"),
        ({"AWS_PROFILE": "nobody"}, "{bucket}/run", "(nobody) could not be found"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "{bucket}/run", "must start with http"),
    ],
)
def test_a_wrong_key_or_bucket_is_an_error_at_submission(
    command, bucket, recipe, latents, monkeypatch, variables, out, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    refused = command("train", recipe, data=latents, out=out.format(bucket=bucket), launcher="slurm")
    assert refused.wait() == 2
    assert message in refused.log.read_text()
    assert "Submitted" not in refused.log.read_text()
