"""Which errors are the fast path's fault, so that stepping down from it may help."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dit.execution import Execution
from infra.errors import FastPathFailed, explain, is_expected, is_of_a_collective
from infra.launch.rank import Rank

_COMPILERS = ("torch._dynamo", "torch._inductor", "triton")


@contextmanager
def trying(execution: Execution, rank: Rank) -> Iterator[None]:
    """Wrap a trial's use of the fast path. Reading its data and computing its reference stay outside."""
    try:
        yield
    except Exception as error:
        # With no fast path left to blame, an error is the machine's, and the launcher knows what to do about those.
        if not execution.is_plain and not _has_another_cause(error):
            raise _failure(error, rank) from error
        raise


def blaming_the_compiler(work: Callable[..., None], *arguments: Any) -> None:
    """Run the real work, which meets shapes that the trial did not. Its last argument is the rank."""
    try:
        work(*arguments)
    except Exception as error:
        if isinstance(error, FastPathFailed) or type(error).__module__.startswith(_COMPILERS):
            raise _failure(error, arguments[-1]) from error
        raise


def _has_another_cause(error: Exception) -> bool:
    """The network failed, or the request is wrong. An OSError counts, as the compiler writes files."""
    return is_of_a_collective(error) or (is_expected(error) and not isinstance(error, FastPathFailed | OSError))


def _failure(error: Exception, rank: Rank) -> FastPathFailed:
    return FastPathFailed(f"on rank {rank.index}, {explain(error)}")
