"""The stages of text, each beside its baseline."""

import importlib
import json
import lzma
import time
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from benchmarks import inputs
from benchmarks import text_baselines as baselines
from benchmarks.case import Case
from benchmarks.images import logged_rate, sample_rate
from benchmarks.measure import Row, both, ceiling, dit_here, rate, steady
from dit.models.counting import gflops
from dit.weights.native import DEFAULT_TOKENIZER
from pipeline.settings.text import EMBEDDED_TOKENIZER
from pipeline.shards.format import ShardManifest
from pipeline.sources.source import DATA
from pipeline.text.tokenizer import load_tokenizer


def train_text(case: Case, scratch: Path) -> Iterator[Row]:
    config, data, run = case.text_config, inputs.token_shards(scratch / "tokens", case), scratch / "run"
    size = [f"--langdit.{name}={getattr(config, name)}" for name in ("depth", "width", "heads", "length")]
    flags = ("--langdit.preset=R7", "--langdit.packing=crops", f"--global-batch={case.text_batch}", *size)
    command = ("train", "langflow-owt", "--data", data, "--out", run, *flags, *case.fast_path, *case.precision)
    logged = partial(logged_rate, case, command, run, "tokens_per_second")
    tokens, baseline = both(logged, partial(steady, baselines.training, case))
    ours = tokens._replace(rate=tokens.rate / config.length)
    yield Row(f"Training {case.text_title}: sequences", ours, baseline, ceiling(3 * gflops(config)))


def sample_text(case: Case, scratch: Path) -> Iterator[Row]:
    weights = inputs.weights(scratch, case.text_config)
    flags = ("--batch", case.text_batch, "--decoder", EMBEDDED_TOKENIZER)
    ours = partial(sample_rate, case, scratch, weights, case.text_batch, 4 * case.steps, *flags)
    sides = both(ours, partial(steady, baselines.sampling, case))
    yield Row(f"Sampling {case.text_title}: sequence-calls", *sides, ceiling(gflops(case.text_config)))


def tokenize(case: Case, scratch: Path) -> Iterator[Row]:
    """`dit tokenize` from one JSON Lines file to shards, planning included, once the tokenizer is loaded."""
    prose = lzma.decompress((DATA / "prose.jsonl.xz").read_bytes())
    for copies in (40, 400):
        with (file := scratch / f"{copies}.jsonl").open("wb") as stream:
            stream.writelines([prose] * copies)
        ours, baseline = (steady(side, file, CUDA_VISIBLE_DEVICES="") for side in (_tokenizing, _by_transformers))
        limit = steady(_batch_encoding, [json.loads(line)["text"] for line in prose.splitlines()] * 10).rate
        yield Row(f"Tokenizing {file.stat().st_size / 1e6:.0f} MB: tokens", ours, baseline, limit)


def _batch_encoding(documents: list[str]) -> float:
    backend = load_tokenizer(DEFAULT_TOKENIZER).backend
    return rate(lambda: backend.encode_batch_fast(documents), sum(map(len, backend.encode_batch_fast(documents))))


def _by_transformers(file: Path) -> float:
    """A thousand documents at a time, into one array on the disk."""
    from transformers import AutoTokenizer

    tokenizer, start, count = AutoTokenizer.from_pretrained(DEFAULT_TOKENIZER), time.perf_counter(), 0
    with file.open() as lines, file.with_suffix(".bin").open("wb") as out:
        while documents := [json.loads(line)["text"] for line in islice(lines, 1000)]:
            rows = tokenizer(documents, return_attention_mask=False, verbose=False).input_ids
            count += out.write(np.fromiter(chain.from_iterable(rows), np.uint16).tobytes()) // 2
    return count / (time.perf_counter() - start)


def _tokenizing(file: Path) -> float:
    for module in ("pipeline.stages.tokenize", "infra.launch.execute", "prometheus_client", "webdataset"):
        importlib.import_module(module)  # or the imports would be timed
    load_tokenizer(DEFAULT_TOKENIZER)
    start, out = time.perf_counter(), file.with_suffix("")
    dit_here("tokenize", str(file), str(out))
    return sum(shard.tokens or 0 for shard in ShardManifest.read(out, "tokens").shards) / (time.perf_counter() - start)
