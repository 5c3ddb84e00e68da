"""Generative perplexity: a language model's perplexity on samples. Repetition lowers it, so entropy is reported too."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

Counting = Literal["langflow", "mdlm"]
CONTEXT = 1024
_NGRAM = 4


class Window(NamedTuple):
    """The tokens of one sample that the scorer sees in one forward pass."""

    sample: int
    tokens: np.ndarray
    counted: np.ndarray
    """A mask over tokens[1:] of the targets that count. The first token is never a target."""


def windows(samples: Sequence[Sequence[int]], counting: Counting, eos: int, length: int, context: int) -> list[Window]:
    """Cut the samples into windows. LangFlow's rule counts all of a sample's first `context` tokens.

    MDLM's rule truncates to the generator's `length` and pads with EOS to the longest sample. It counts only the first
    EOS of each window, even if that is padding.
    """
    rows = [np.array(tokens[: context if counting == "langflow" else length], np.int64) for tokens in samples]
    longest, found = max(map(len, rows)), []
    for number, row in enumerate(rows):
        if counting == "langflow":
            found.append(Window(number, row, np.ones(max(0, len(row) - 1), bool)))
            continue
        row = np.append(row, [eos] * (len(row) < longest)).astype(np.int64)
        for start in range(0, len(row), context):
            is_eos = row[start : start + context] == eos
            found.append(Window(number, row[start : start + context], (~is_eos | (is_eos.cumsum() == 1))[1:]))
    return [window for window in found if window.counted.any()]


@torch.no_grad()
def surprisal(scorer: Any, batch: Sequence[Window]) -> list[float]:
    """Return each window's summed NLL over its counted tokens. A causal model cannot see the right padding."""
    rows = [torch.from_numpy(window.tokens).to(scorer.device) for window in batch]
    logits = scorer(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), use_cache=False).logits
    losses = (
        F.cross_entropy(own[: len(row) - 1].float(), row[1:], reduction="none")
        for own, row in zip(logits, rows, strict=True)
    )
    return [
        float(loss.cpu().double().numpy()[window.counted].sum()) for loss, window in zip(losses, batch, strict=True)
    ]


def score(
    scorer: Any, scored: Sequence[Window], samples: int, batch: int, advance: Callable[[int], None]
) -> tuple[float, float, int]:
    """Return GenPPL pooled over all counted tokens, its standard error over samples, and the number of tokens."""
    sums, counts = np.zeros(samples), np.zeros(samples)
    by_length = sorted(scored, key=lambda window: -len(window.tokens))
    for start in range(0, len(by_length), batch):
        group = by_length[start : start + batch]
        for window, total in zip(group, surprisal(scorer, group), strict=True):
            sums[window.sample] += total
            counts[window.sample] += window.counted.sum()
        advance(len(group))
    mean = sums.sum() / counts.sum()
    # The standard error of a ratio of sums comes from the delta method.
    deviation = math.sqrt(samples / (samples - 1) * np.square(sums - mean * counts).sum()) / counts.sum()
    return math.exp(mean), math.exp(mean) * deviation, int(counts.sum())


def entropy(tokens: Sequence[int] | np.ndarray) -> float:
    """Return the entropy of one sample's token frequencies, in nats."""
    shares = np.unique(tokens, return_counts=True)[1] / max(1, len(tokens))
    return float(np.dot(shares, np.log(1 / shares)))


def repeated_share(tokens: Sequence[int]) -> float:
    """Return the fraction of a sample's 4-grams that repeat an earlier one."""
    runs = list(zip(*(tokens[start:] for start in range(_NGRAM)), strict=False))
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
