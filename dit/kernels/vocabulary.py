"""The softmax over a vocabulary, in float32, of logits (tokens, words). The kernels are for use without gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from dit.kernels.ops import triton_op


def softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits.float() / temperature).softmax(1).to(logits.dtype)


def softmax_and_entropy(logits: Tensor) -> tuple[Tensor, Tensor]:
    log_p = logits.float().log_softmax(1)
    p = log_p.exp()
    return p.to(logits.dtype), -(p * log_p).sum(1)


def grad_and_surprisal(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """-ln p[token] comes second. First is its gradient in the logits: p, less one at the token."""
    log_p, index = logits.float().log_softmax(1), tokens[:, None]
    surprisal = -log_p.gather(1, index)
    if torch.compiler.is_compiling():  # the comparison fuses into the one pass, where a scatter would not
        is_token = torch.arange(logits.shape[1], device=logits.device) == index
        return (log_p.exp() - is_token.float()).to(logits.dtype), surprisal[:, 0]
    return log_p.exp_().scatter_(1, index, (-surprisal).expm1()).to(logits.dtype), surprisal[:, 0]


KERNELS: dict[Callable, Callable] = {
    plain: triton_op(plain) for plain in (softmax, softmax_and_entropy, grad_and_surprisal)
}
