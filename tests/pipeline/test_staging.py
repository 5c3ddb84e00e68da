import hashlib
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from infra.storage.staging import Original, Staging
from pipeline.shards.format import ShardManifest
from pipeline.shards.reader import ShardReader
from tests.support import assert_same_state, flip_byte


class Counted:
    def __init__(self, file):
        self.file, self.opened = file, 0

    def open(self, mode):
        self.opened += 1
        return self.file.open(mode)


def originals(count, size=1000):
    files = [Path(f"file-{number}") for number in range(count)]
    for number, file in enumerate(files):
        file.write_bytes(bytes([number]) * size)
    return [Original(Counted(file), size, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files]


def staged(files, ranks=1):
    with ExitStack() as stack:
        stagings = [stack.enter_context(Staging(files, Path("scratch"))) for _ in range(ranks)]
        for staging in stagings:
            staging._thread.join()
    return [staging.copies for staging in stagings]


def test_a_nodes_ranks_and_later_jobs_share_one_copy():
    files = originals(20)
    first, *others = staged(files, ranks=4) + staged(files)
    assert all(copies == first for copies in others)
    assert [copy.read_bytes() for copy in first] == [file.path.file.read_bytes() for file in files]
    assert [file.path.opened for file in files] == [1] * 20


def test_only_what_fits_and_is_undamaged_is_staged(monkeypatch):
    def small_disk(folder):
        return SimpleNamespace(total=4000, free=4000 - sum(file.stat().st_size for file in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    files = originals(6)
    flip_byte("file-1", 0)
    assert [bool(copy) for copy in staged(files)[0]] == [True, False, True, True, False, False]
    assert not list(Path("scratch").rglob("*.partial"))


def test_reads_move_to_the_copies_and_back_if_those_go_bad(latents):
    shutil.copytree(latents, "data")
    reader, everything = ShardReader(Path("data"), ShardManifest.read(latents, "latents")), np.arange(30)
    expected = list(reader.payloads(everything))
    reader = ShardReader(Path("data"), ShardManifest.read(latents, "latents"))
    with reader.staged_in(Path("scratch")) as staging:
        staging._thread.join()
        Path("data/shard-00000.tar").unlink()
        flip_byte(staging.copies[1], 1800)
        staging.copies[2].unlink()
        assert list(reader.payloads(everything)) == expected
        assert [bool(copy) for copy in staging.copies] == [True, False, False]


def test_scratch_may_name_a_variable_of_the_job_and_changes_no_result(dit, recipe, latents, trained, monkeypatch):
    Path("site.yaml").write_text("scratch: $$NODE_DISK/dit")
    monkeypatch.setenv("DIT_SITE", "site.yaml")
    assert "not staged" in dit.ok("train", recipe, data=latents, out="run", steps=1).err
    monkeypatch.setenv("NODE_DISK", "disk")
    dit.ok("train", recipe, data=latents, out="run")
    assert len([file for file in Path("disk/dit").glob("*/*") if not file.suffix]) == 3
    assert_same_state("run", trained, 20)
