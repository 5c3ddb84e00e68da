"""The commands that score, from start to end, beside a script that gets the same number from the usual library."""

import json
import lzma
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import torch

from benchmarks import inputs, text_baselines
from benchmarks.case import ON_GPU, Case
from benchmarks.measure import Row, ceiling, isolated, run_dit, whole
from dit.metrics import precision_recall as metric
from dit.models.counting import gflops
from infra.devices import default_device
from pipeline.sources.source import DATA

_INCEPTION_GFLOPS, _GPT2_GFLOPS_A_TOKEN = 5.71, 0.124
_SCORER, _CHARACTERS = "openai-community/gpt2", 1000
_NLL_STEPS = 16 if ON_GPU else 2


def fid(case: Case, scratch: Path) -> Iterator[Row]:
    """With random weights, which take the same time."""
    weights = inputs.random_inception(scratch / "inception.pth")
    folders = [inputs.png_folder(scratch / str(seed), case, seed) for seed in (0, 1)]
    ours = run_dit("fid", *folders, "--weights", weights, XDG_CACHE_HOME=str(scratch))
    sides = (whole(side, 2 * case.count) for side in (ours, isolated(_torch_fidelity, *folders, weights)))
    limit = ceiling(_INCEPTION_GFLOPS, fp32=True)
    yield Row(f"`dit fid`, {case.count:,} against {case.count:,}: images", next(sides), next(sides), limit)


def _torch_fidelity(samples: Path, reference: Path, weights: Path) -> dict:
    from torch_fidelity import calculate_metrics

    network = {"feature_extractor": "inception-v3-compat", "feature_extractor_weights_path": str(weights)}
    wanted = {"fid": True, "isc": True, "prc": True, "feature_layer_prc": "2048"}
    return calculate_metrics(
        input1=str(samples), input2=str(reference), cuda=ON_GPU, verbose=False, **network, **wanted
    )


def genppl(case: Case, scratch: Path) -> Iterator[Row]:
    documents = [
        json.loads(line)["text"] for line in lzma.decompress((DATA / "prose.jsonl.xz").read_bytes()).splitlines()
    ]
    prose = " ".join(documents)
    texts = list(islice(cycle(prose[at:][:_CHARACTERS] for at in range(0, 400_000, _CHARACTERS)), case.count))
    baseline = isolated(text_baselines.perplexity, _SCORER, texts)  # first, so that it is this side which downloads
    ours = run_dit("genppl", inputs.json_lines(scratch / "texts.jsonl", texts), "--scorer", _SCORER)
    tokens = baseline.result[1]
    limit = ceiling(_GPT2_GFLOPS_A_TOKEN, fp32=True)
    yield Row(
        f"`dit genppl` by GPT-2, {case.count:,} texts: tokens", whole(ours, tokens), whole(baseline, tokens), limit
    )


def nll(case: Case, scratch: Path) -> Iterator[Row]:
    """A Heun step is four calls forward and backward, for the inputs' gradients only."""
    weights, data = inputs.weights(scratch, case.text_config), inputs.token_shards(scratch / "tokens", case)
    ours = run_dit("nll", weights, data, "--count", case.text_batch, "--steps", _NLL_STEPS)
    baseline, items = isolated(text_baselines.likelihood, case, weights, _NLL_STEPS), case.text_batch * _NLL_STEPS
    limit = ceiling(8 * gflops(case.text_config), fp32=True)
    yield Row(
        f"`dit nll`, {case.text_batch} sequences: sequence-steps", whole(ours, items), whole(baseline, items), limit
    )


def precision_recall(case: Case, scratch: Path) -> Iterator[tuple[str, str]]:
    for samples in (5_000, 50_000):
        _, seconds, peak, _ = isolated(_precision_recall, samples)
        yield f"Precision and recall of {samples:,} samples against 10,000", f"{seconds:.0f} s, {peak / 1e9:.1f} GB"


def _precision_recall(samples: int) -> tuple[float, float]:
    return metric.precision_recall(*(torch.randn(count, 2048, device=default_device()) for count in (samples, 10_000)))
