"""A LangDiT's logits, raw + coefficient z C^T, made a few thousand tokens at a time and never held whole.

For a batch of 32 x 1024 tokens and 151,936 words they would be 20 GB.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from dit.execution import Execution
from dit.kernels.cross_entropy import ChunkedCrossEntropy
from dit.kernels.fusion import compiled, fused
from dit.kernels.vocabulary import KERNELS, grad_and_surprisal, softmax, softmax_and_entropy

LOGITS_AT_ONCE = {"cuda": 400_000_000, "cpu": 32_000_000, "meta": 2**62}
_MOST_KEPT_LOGITS = 128_000_000
_ALIGNMENT = 64  # matmuls are much slower with an odd number of words
_IMPOSSIBLE = -1e30


@dataclass(frozen=True)
class Vocabulary:
    """The head's weights and the codebook, padded. Make it once for all the calls that share them."""

    size: int
    matrix: Tensor
    bias: Tensor
    codebook: Tensor
    sources: tuple[Tensor, ...]
    """What `bias` and the trained columns of `matrix` were made from."""
    execution: Execution

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor, codebook: Tensor, *, joined: bool, execution: Execution) -> Self:
        """`joined` makes one matmul of two, [h ; coefficient z] [W ; C]^T, with the shortcut in the weights' type."""
        size, sources = len(weight), [bias, weight]
        padding = -size % _ALIGNMENT
        if joined:
            codebook = codebook.to(weight.dtype)
            sources += [codebook] * codebook.requires_grad
            weight = torch.cat([weight, codebook], dim=1)
        matrix, codebook = (F.pad(rows, (0, 0, 0, padding)) for rows in (weight, codebook))
        return cls(size, matrix, F.pad(bias, (0, padding), value=_IMPOSSIBLE), codebook, tuple(sources), execution)


@dataclass(frozen=True)
class Logits:
    vocabulary: Vocabulary
    features: Tensor
    """(batch, length, columns of the matrix)."""
    shortcut: Tensor | None = None
    """coefficient z in float32, unless it is among the features. Plaid's coefficients are too large for bf16."""
    trains_codebook: Tensor | None = None
    """It says which tokens send a gradient to the codebook. By default all do."""

    def dense(self) -> Tensor:
        """(batch, length, V) in float32."""
        return self._by_chunks(_identity)[0][..., : self.vocabulary.size]

    def argmax(self) -> Tensor:
        return self._by_chunks(_argmax)[0]

    def estimate(self, temperature: float = 1.0) -> Tensor:
        """xhat = softmax(logits / temperature) C."""
        return self._by_chunks(_estimate, constants=(self._kernel(softmax), temperature))[0]

    def gated_estimate(self) -> Tensor:
        """xhat times 1 - entropy / ln V, so that a guess counts for as much as it is sure."""
        estimate, entropy = self._by_chunks(_estimate_and_entropy, constants=(self._kernel(softmax_and_entropy),))
        return _gated(estimate, entropy, self.vocabulary.size)

    def surprisal_and_estimate(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """-ln p[token] and xhat."""
        return self._by_chunks(_surprisal_and_estimate, tokens)

    def cross_entropy(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of -ln p[token], and without a gradient each token's own."""
        vocabulary = self.vocabulary
        if self.shortcut is not None or not torch.is_grad_enabled():
            (surprisal,) = self._by_chunks(_surprisal, tokens)
            return surprisal.mean(), surprisal.detach()
        kernel = KERNELS[grad_and_surprisal] if vocabulary.execution.kernels else grad_and_surprisal
        inputs = (self.features.flatten(0, 1), vocabulary.matrix.detach(), vocabulary.bias.detach(), tokens.flatten())
        mean, surprisal = ChunkedCrossEntropy.apply(*inputs, self._chunk_tokens, kernel, *vocabulary.sources)
        return mean, surprisal.view(tokens.shape)

    def sparing_codebook(self, rows: Tensor) -> Self:
        return replace(self, trains_codebook=(~rows)[:, None].expand(self.features.shape[:2]))

    def _kernel(self, plain: Callable) -> Callable:
        return KERNELS[plain] if self.vocabulary.execution.kernels and not torch.is_grad_enabled() else plain

    @property
    def _chunk_tokens(self) -> int:
        return max(64, LOGITS_AT_ONCE[self.features.device.type] // len(self.vocabulary.bias) // 64 * 64)

    def _by_chunks(self, reduce: Callable, tokens: Tensor | None = None, constants: tuple = ()) -> tuple[Tensor, ...]:
        """Unless there are few logits in all, a backward pass makes each chunk's again."""
        vocabulary, shape = self.vocabulary, self.features.shape[:2]
        weights = (vocabulary.matrix, vocabulary.bias, vocabulary.codebook)
        run: Callable = compiled(_reduce_chunk) if vocabulary.execution.compile else _reduce_chunk
        by_token = [
            x if x is None else x.flatten(0, 1) for x in (self.features, self.shortcut, self.trains_codebook, tokens)
        ]
        count = -(-shape.numel() // self._chunk_tokens)
        results = []
        for chunk in zip(
            *([None] * count if x is None else x.split(self._chunk_tokens) for x in by_token), strict=True
        ):
            arguments = (reduce, constants, *weights, *chunk)
            if torch.is_grad_enabled() and shape.numel() * len(vocabulary.bias) > _MOST_KEPT_LOGITS:
                results.append(checkpoint(run, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                results.append(run(*arguments))
        return tuple(
            (torch.cat(parts) if count > 1 else parts[0]).unflatten(0, shape) for parts in zip(*results, strict=True)
        )


def _reduce_chunk(
    reduce: Callable,
    constants: tuple,
    matrix: Tensor,
    bias: Tensor,
    codebook: Tensor,
    features: Tensor,
    shortcut: Tensor | None,
    trains_codebook: Tensor | None,
    tokens: Tensor | None,
) -> tuple[Tensor, ...]:
    logits = F.linear(features, matrix, bias)
    if trains_codebook is None or shortcut is None:
        logits = logits if shortcut is None else logits.float().addmm(shortcut, codebook.T)
        return reduce(logits, lambda p: (p.to(codebook.dtype) @ codebook).float(), tokens, *constants)
    # Beside the codebook stands a detached twin, and each token uses one of the two.
    twins, live = torch.cat([codebook, codebook.detach()], dim=1), trains_codebook[:, None]
    logits = logits.float().addmm(torch.cat([shortcut * live, shortcut * ~live], dim=1), twins.T)
    return reduce(logits, lambda p: torch.where(live, *(p @ twins).chunk(2, dim=1)), tokens, *constants)


@fused
def _gated(estimate: Tensor, entropy: Tensor, words: int) -> Tensor:
    return estimate * (1 - entropy / math.log(words)).clamp(0, 1)[..., None]


def _identity(logits: Tensor, *_: Any) -> tuple[Tensor]:
    return (logits.float(),)


def _argmax(logits: Tensor, *_: Any) -> tuple[Tensor]:
    return (logits.argmax(1),)


def _estimate(logits: Tensor, mix: Callable, _: None, softmax: Callable, temperature: float) -> tuple[Tensor]:
    return (mix(softmax(logits, temperature)),)


def _estimate_and_entropy(logits: Tensor, mix: Callable, _: None, softmax: Callable) -> tuple[Tensor, Tensor]:
    p, entropy = softmax(logits)
    return mix(p), entropy


def _surprisal(logits: Tensor, _: Callable, tokens: Tensor) -> tuple[Tensor]:
    return (F.cross_entropy(logits.float(), tokens, reduction="none"),)


def _surprisal_and_estimate(logits: Tensor, mix: Callable, tokens: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.float().log_softmax(1)
    return -log_p.gather(1, tokens[:, None])[:, 0], mix(log_p.exp())
