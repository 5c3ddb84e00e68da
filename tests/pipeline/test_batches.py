import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dit.batch import Batch
from infra.errors import Fault
from infra.launch.rank import Rank
from infra.storage import ranges
from pipeline.settings.recipe import Recipe
from pipeline.shards.format import ShardManifest
from pipeline.shards.latents import read_moments
from pipeline.shards.reader import ShardReader
from pipeline.tasks import task_of
from pipeline.tasks.order import Order
from tests.support import TINY_RECIPE, flip_byte, losses, read_shards

SHAPE = (4, 4, 4)


def reader_of(folder):
    return ShardReader(folder, ShardManifest.read(folder, "latents"))


@given(st.integers(1, 60), st.integers(1, 4), st.integers(1, 5), st.integers(0, 99))
def test_each_epoch_holds_every_example_once_at_any_rank_count(examples, ranks, rank_batch, seed):
    order = Order(examples, ranks * rank_batch, seed)
    steps = range(2 * examples // order.global_batch + 1)

    def stream(count):
        shares = [order.examples_at(order.positions(step, Rank(i, count))) for step in steps for i in range(count)]
        assert len({len(share) for share in shares}) == 1
        return np.concatenate(shares).tolist()

    seen = stream(ranks)
    assert seen == stream(1)
    assert sorted(seen[:examples]) == sorted(seen[examples : 2 * examples]) == list(range(examples))


def test_the_first_batch_mixes_sorted_classes_and_epochs_and_seeds_differ():
    order = Order(100_000, 256, seed=0)
    first = order.examples_at(np.arange(256))
    assert len(set(first // 100)) > 200
    assert not np.array_equal(first, order.examples_at(100_000 + np.arange(256)))
    assert not np.array_equal(first, Order(100_000, 256, seed=1).examples_at(np.arange(256)))


def test_indexed_reads_equal_webdatasets(latents):
    expected, reader, wanted = read_shards(latents), reader_of(latents), np.random.default_rng(0).permutation(30)
    assert np.array_equal(read_moments(reader, wanted, SHAPE), [expected[i]["moments.npy"] for i in wanted])
    assert reader.labels.tolist() == [example["cls"] for example in expected]


def dataset_of(latents):
    return task_of(recipe := Recipe(**TINY_RECIPE)).dataset(recipe, latents)


def test_a_steps_latents_depend_on_neither_ranks_nor_micro_batches_nor_restarts(latents):
    def of_rank(rank, steps):
        with dataset_of(latents).batches(rank, steps) as batches:
            return list(batches)

    def drawn(steps, ranks, micro_batch):
        batches = (
            x for step in zip(*(of_rank(Rank(i, ranks), steps) for i in range(ranks)), strict=True) for x in step
        )
        return torch.cat([part["latents"] for batch in batches for part in batch.split(micro_batch)])

    assert torch.equal(drawn(range(3, 9), ranks=4, micro_batch=1), drawn(range(9), ranks=1, micro_batch=8)[24:])


def test_a_latent_is_a_fresh_draw_from_either_view_and_a_tenth_of_the_labels_are_dropped(latents):
    moments = torch.tensor([[-10.0, 0.5], [10.0, 2.0]]).view(1, 2, 2, 1, 1, 1).expand(4000, 2, 2, *SHAPE)
    batch = dataset_of(latents)._draw(Batch.of({"moments": moments, "labels": torch.ones(4000).long()}, 0, 0, 4000))
    x, shares = batch["latents"], batch["conditions"].bincount() / 4000
    assert shares.tolist() == pytest.approx([0, 0.9, 0, 0.1], abs=0.015)
    mirrored = x.mean((1, 2, 3)) > 0
    assert mirrored.float().mean().item() == pytest.approx(0.5, abs=0.03)
    assert (x[~mirrored].std().item(), x[mirrored].std().item()) == pytest.approx((0.5, 2.0), rel=0.02)


def test_one_shard_feeds_two_ranks_as_three_uneven_ones_feed_one(dit, source, tiny_vae, recipe, latents):
    dit.ok("encode", source, "one", size=32, vae=tiny_vae, batch=2)
    dit.ok("encode", source, "three", size=32, vae=tiny_vae, batch=2, shard_size=13)
    flags = {"steps": 5, "precision": "fp32", "model.dropout": 0}
    dit.ok("train", recipe, data="one", out="a", ranks_per_node=2, **flags)
    dit.ok("train", recipe, data="three", out="b", **flags)
    assert losses("a") == pytest.approx(losses("b"), rel=1e-5)


DAMAGE = {
    "truncated": lambda file: os.truncate(file, 2048),
    "altered": lambda file: flip_byte(file, 1800),
    "missing": os.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("resuming", [False, True])
def test_a_damaged_shard_stops_the_job_by_name(dit, recipe, latents, trained, damage, resuming):
    shutil.copytree(latents, "data")
    DAMAGE[damage]("data/shard-00001.tar")
    if resuming:
        shutil.copytree(trained, "run")
    assert "shard-00001.tar" in dit.refuses("train", recipe, data="data", out="run", steps=30)
    assert resuming or not Path("run/metrics.jsonl").exists()


def test_a_damaged_index_or_manifest_stops_the_job(dit, recipe, latents):
    shutil.copytree(latents, "data")
    flip_byte("data/shard-00002.index.npy", -1)
    assert "shard-00002.index.npy" in dit.refuses("train", recipe, data="data", out="run")
    os.truncate("data/manifest.json", 100)
    assert "manifest.json is damaged" in dit.refuses("train", recipe, data="data", out="run")
    Path("data/manifest.json").write_text('{"format_version": 4}')
    assert "newer dit-suite" in dit.refuses("train", recipe, data="data", out="run")


def test_a_dropped_connection_changes_no_sample_and_a_lasting_one_names_the_shard(latents, monkeypatch):
    reader, wanted = reader_of(latents), np.arange(30)
    expected = read_moments(reader, wanted, SHAPE)
    failures, pread = iter([True, True, False] * 20), os.pread

    def flaky(*arguments):
        if next(failures, True):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return pread(*arguments)

    monkeypatch.setattr(ranges, "RETRY_WAITS_SECONDS", (0, 0))
    monkeypatch.setattr(os, "pread", flaky)
    assert np.array_equal(read_moments(reader, wanted[:20], SHAPE), expected[:20])
    with pytest.raises(Fault, match=r"shard-00002\.tar"):
        read_moments(reader, wanted[-1:], SHAPE)
