"""Each program reads one token's logits twice: first for their maximum and sum, then to write the probabilities."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dit.kernels.gpu.rows import dense, row_options

_MAX_BLOCK = 8192
_MIN_LOGIT = tl.constexpr(-1e30)  # with -inf, a lane that sees only padding would compute NaN


def softmax(logits: Tensor, temperature: float) -> Tensor:
    return _launch(logits, None, temperature, with_numbers=False)[0]


def softmax_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor | None]:
    return _launch(logits, None, 1.0, with_numbers=True)


def grad_and_surprisal(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
    return _launch(logits, tokens, 1.0, with_numbers=True)


def _launch(
    logits: Tensor, tokens: Tensor | None, temperature: float, with_numbers: bool
) -> tuple[Tensor, Tensor | None]:
    rows, words = logits.shape
    out, numbers = logits.new_empty(rows, words), logits.new_empty(rows, dtype=torch.float32) if with_numbers else None
    options = row_options(min(words, _MAX_BLOCK))
    _softmax[(rows,)](dense(logits), dense(tokens), out, numbers, 1 / temperature, words, **options)
    return out, numbers


@triton.jit
def _scaled(logits, columns, inv_temperature, WORDS: tl.constexpr):
    x = tl.load(logits + columns, columns < WORDS, other=0).to(tl.float32)
    return tl.where(columns < WORDS, tl.maximum(x * inv_temperature, _MIN_LOGIT, tl.PropagateNan.ALL), _MIN_LOGIT)


@triton.jit
def _softmax(logits, tokens, out, numbers, inv_temperature, WORDS: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits, out = logits + row * WORDS, out + row * WORDS
    largest, total = tl.full((), _MIN_LOGIT, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WORDS, BLOCK):
        x = _scaled(logits, start + lanes, inv_temperature, WORDS)
        new_largest = tl.maximum(largest, tl.max(x))
        total = total * tl.exp(largest - new_largest) + tl.exp(x - new_largest)
        largest = new_largest
    log_total, entropy = tl.log(tl.sum(total)), tl.zeros((BLOCK,), tl.float32)
    if tokens is not None:
        token = tl.load(tokens + row)
        tl.store(numbers + row, log_total - (_scaled(logits, token, inv_temperature, WORDS) - largest))
    for start in range(0, WORDS, BLOCK):
        log_p = _scaled(logits, start + lanes, inv_temperature, WORDS) - largest - log_total
        p = tl.exp(log_p)
        if tokens is not None:
            p = tl.where(start + lanes == token, p - 1, p)
        else:
            entropy -= p * log_p
        tl.store(out + start + lanes, p, start + lanes < WORDS)
    if tokens is None and numbers is not None:
        tl.store(numbers + row, tl.sum(entropy))
