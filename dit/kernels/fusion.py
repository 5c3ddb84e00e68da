"""Compiles the arithmetic outside the blocks. Called one by one, its hundreds of small operators would take the host
longer than a small model's whole step takes a GPU.

Leave embedding lookups outside: compiled, their gradients are summed in no fixed order.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, wraps

import torch
from torch import Tensor

_is_fusing = ContextVar("is_fusing", default=False)
is_fusing = _is_fusing.get


@contextmanager
def fusing(enabled: bool) -> Iterator[None]:
    """Meanwhile, this thread runs each `fused` function compiled."""
    token = _is_fusing.set(enabled)
    try:
        yield
    finally:
        _is_fusing.reset(token)


def fused[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """It is compiled for each shape, and for each value of an argument that is no tensor."""

    @wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        is_eager = torch.compiler.is_compiling() or not is_fusing()
        return (function if is_eager else compiled(function))(*arguments, **options)

    return call


def table(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """While fusing, keep the tensors that it makes. Elsewhere they may be stand-ins that have only a shape."""
    kept = lru_cache(maxsize=32)(function)

    @wraps(function)
    def call(*arguments: Hashable) -> Tensor:
        return (function if torch.compiler.is_compiling() or not is_fusing() else kept)(*arguments)

    return call


@cache
def compiled(function: Callable) -> Callable:
    # A function may see full and last batches, with and without gradients: more than the default of 8.
    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    return torch.compile(function, dynamic=False)
