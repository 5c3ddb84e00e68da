"""Softmax in float32 over logits of shape (tokens, vocabulary). The kernels do not support autograd."""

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
    """Return the gradient of -ln p[token] with respect to the logits, p - one_hot(token), and -ln p[token] itself."""
    log_p, index = logits.float().log_softmax(1), tokens[:, None]
    surprisal = -log_p.gather(1, index)
    if torch.compiler.is_compiling():  # a comparison fuses into the same kernel, but a scatter would not
        is_token = torch.arange(logits.shape[1], device=logits.device) == index
        return (log_p.exp() - is_token.float()).to(logits.dtype), surprisal[:, 0]
    return log_p.exp_().scatter_(1, index, (-surprisal).expm1()).to(logits.dtype), surprisal[:, 0]


KERNELS: dict[Callable, Callable] = {
    plain: triton_op(plain) for plain in (softmax, softmax_and_entropy, grad_and_surprisal)
}
