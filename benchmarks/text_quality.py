"""What the text quickstart's model learns from real documents, beside real text, shuffled text and a unigram model."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.case import Case
from benchmarks.inputs import json_lines
from pipeline.settings.text import EMBEDDED_TOKENIZER, TokenizeSettings
from pipeline.shards.format import ShardManifest
from pipeline.shards.tokens import Sequences
from pipeline.text.corpus import Corpus
from pipeline.text.tokenizer import load_tokenizer

_LENGTH, _SAMPLES, _SEQUENCES = 32, 128, 128


def shuffled_documents(source: Path, file: Path) -> Path:
    """Or the last documents, which validate, would all be by one author."""
    corpus = Corpus.open(source, TokenizeSettings())
    documents = [text for part in range(len(corpus.parts)) for text in corpus.documents(part)]
    return json_lines(file, [documents[number] for number in np.random.default_rng(0).permutation(len(documents))])


def unigram_nll(tokens: Path, length: int, count: int) -> float:
    """Of the windows that `dit nll` takes, under the training tokens' counts plus a half."""
    training, vocabulary = _windows(tokens, length, None), ShardManifest.read(tokens, "tokens").settings["vocabulary"]
    counts = np.bincount(training.flatten(), minlength=vocabulary) + 0.5
    return float(-np.log(counts / counts.sum())[_windows(tokens, length, count)].mean())


def _windows(tokens: Path, length: int, count: int | None) -> np.ndarray:
    """So many of the validation windows, or all of the training windows."""
    sequences = Sequences(tokens, ShardManifest.read(tokens, "tokens"), length, "crops", validation=bool(count))
    return sequences.at(sequences.spread(count or len(sequences)))


def _dit(*arguments: object) -> dict:
    command = [sys.executable, "-m", "pipeline", *map(str, arguments), "--launcher=local", "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def text_quality(case: Case, source: Path, scratch: Path) -> str:
    documents, tokens = shuffled_documents(source, scratch / "documents.jsonl"), scratch / "tokens"
    rows = ["| Text | NLL, nats a token | GenPPL | Entropy |", "|---|--:|--:|--:|"]

    def add(name: str, nll: str, score: dict) -> None:
        entropy = score.get("scorer_entropy", score["entropy"])
        rows.append(
            f"| {name} | {nll} | {score['genppl']:,.0f} ± {score['genppl_standard_error']:,.0f} | {entropy:.2f} |"
        )

    for preset in ("R1", "R7"):
        out = scratch / preset
        score = _dit(
            "run", "quickstart-text", "--source", documents, "--data", tokens, "--out", out, "--langdit.preset", preset
        )
        bound = _dit("nll", out / "run", tokens, "--count", _SEQUENCES)
        add(preset, f"≤ {bound['nll']:.2f} ± {bound['nll_standard_error']:.2f}", score)
    real = _windows(tokens, _LENGTH, _SAMPLES)
    shuffled = np.random.default_rng(0).permuted(real, axis=1)
    for name, nll, windows in (
        ("Real", "", real),
        ("Real, shuffled; the unigram model", f"{unigram_nll(tokens, _LENGTH, _SEQUENCES):.2f}", shuffled),
    ):
        file = json_lines(scratch / f"{len(rows)}.jsonl", load_tokenizer(EMBEDDED_TOKENIZER).decode(windows.tolist()))
        add(name, nll, _dit("genppl", file, "--scorer", "gpt2"))
    return "\n".join(rows)
