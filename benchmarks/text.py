"""The stages of text, each beside its baseline."""

import importlib
import json
import lzma
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import text_baseline
from benchmarks.case import REPEATS, Case, Row, isolated, rate, run_dit
from benchmarks.stages import HUGE_PAGES
from dit.models.langdit import LangDiT
from dit.objectives.generate_text import generate_text
from dit.randomness import RowRandom
from dit.weights.native import DEFAULT_TOKENIZER
from infra.devices import Hardware, default_device
from infra.telemetry.metrics import read_metrics
from pipeline.cli.main import main
from pipeline.folders import Output
from pipeline.sampling.weights import prepare_for_sampling
from pipeline.shards.format import ShardManifest
from pipeline.shards.pieces import Pieces
from pipeline.shards.tokens import to_example
from pipeline.sources.source import DATA
from pipeline.stages.choices import DTYPES, choose_compile, choose_precision
from pipeline.text.tokenizer import load_tokenizer

_BASELINE = "plain, compiled, full logits"


def train_text(case: Case, scratch: Path) -> Iterator[Row]:
    """`dit train` as users run it, on random tokens, so that no tokenizer is downloaded."""
    config = case.text_config
    made = {"tokenizer": DEFAULT_TOKENIZER, "fingerprint": None, "vocabulary": config.vocabulary, "dtype": "<u4"}
    pieces = Pieces(Output(scratch / "tokens", "tokens", made | {"bos": 0, "eos": 0}), 1, 1)
    with pieces.output.claim() as lease:
        tokens = np.random.default_rng(0).integers(config.vocabulary, size=10**7, dtype="<u4")
        pieces.write(0, [to_example("random", tokens, np.array([0]))], lease)
        pieces.commit(pieces.assemble(), lease)
    size = [
        word for name in ("depth", "width", "heads", "length") for word in (f"--langdit.{name}", getattr(config, name))
    ]
    run_dit(
        *("train", "langflow-owt", "--langdit.preset", "R7", *size, "--global-batch", case.text_batch),
        *("--data", pieces.folder, "--out", scratch / "run", "--langdit.packing", "crops"),
        *("--steps", (1 + REPEATS) * case.steps, "--log-every", case.steps),
    )
    ours = median(row["tokens_per_second"] for row in read_metrics(scratch / "run")[1:]) / config.length
    with patch.dict(os.environ, HUGE_PAGES):
        yield Row(
            f"Training LangDiT {case.text_size}, sequences", ours, isolated(text_baseline.training, case), _BASELINE
        )


def sample_text(case: Case, scratch: Path) -> Iterator[Row]:
    with patch.dict(os.environ, HUGE_PAGES):
        ours, baseline = isolated(_sampling, case), isolated(text_baseline.sampling, case)
    yield Row(f"Sampling LangDiT {case.text_size}, sequence-calls", ours, baseline, _BASELINE)


def _sampling(case: Case) -> float:
    device, hardware, model = default_device(), Hardware.here(), LangDiT(case.text_config)
    for name, weight in model.named_parameters():
        if not name.startswith("schedule"):
            torch.nn.init.normal_(weight, std=0.02)
    model.compile_head = choose_compile(None, hardware)
    prepare_for_sampling(model, device, DTYPES[choose_precision(None, hardware)], model.compile_head)
    random, length = RowRandom(torch.arange(case.text_batch, device=device)), model.config.length
    return rate(
        lambda: generate_text(model, random, length, case.steps, 1, ancestral=False), case.steps * case.text_batch
    )


def tokenize(case: Case, scratch: Path) -> Iterator[Row]:
    """`dit tokenize` from one JSON Lines file to shards, planning included, once the tokenizer is loaded."""
    prose = lzma.decompress((DATA / "prose.jsonl.xz").read_bytes())
    baseline = isolated(_batch_encoding, [json.loads(line)["text"] for line in prose.splitlines()] * 10)
    for copies in (40, 400):
        with (file := scratch / f"{copies}.jsonl").open("wb") as stream:
            stream.writelines([prose] * copies)
        ours, peak = isolated(_tokenizing, file)
        work = f"Tokenizing {file.stat().st_size / 1e6:.0f} MB in {peak / 1e6:,.0f} MB of memory, tokens"
        yield Row(work, ours, baseline, "the tokenizer's `encode_batch_fast` alone")


def _batch_encoding(documents: list[str]) -> float:
    backend = load_tokenizer(DEFAULT_TOKENIZER).backend
    return rate(lambda: backend.encode_batch_fast(documents), sum(map(len, backend.encode_batch_fast(documents))))


def _tokenizing(file: Path) -> tuple[float, int]:
    for module in ("pipeline.stages.tokenize", "infra.launch.execute", "prometheus_client", "webdataset"):
        importlib.import_module(module)  # or the imports would be timed
    load_tokenizer(DEFAULT_TOKENIZER)
    start, out = time.perf_counter(), file.with_suffix("")
    assert main(["tokenize", str(file), str(out), "--launcher=local", "--ranks-per-node=1"]) == 0
    seconds, shards = time.perf_counter() - start, ShardManifest.read(out, "tokens").shards
    # Not getrusage, whose peak is inherited from the parent.
    (peak_kilobytes,) = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return sum(shard.tokens or 0 for shard in shards) / seconds, 1024 * int(peak_kilobytes)
