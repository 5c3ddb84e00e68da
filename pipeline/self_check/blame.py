"""Which errors are the tuned path's fault, so that stepping down from it may help."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from infra.errors import FastPathFailed, explain, is_expected, is_of_a_collective
from infra.launch.rank import Rank
from pipeline.planning.execution import TunedPath

_COMPILERS = ("torch._dynamo", "torch._inductor", "triton")


@contextmanager
def trying(path: TunedPath, rank: Rank) -> Iterator[None]:
    """For a trial's use of a path. Reading its data and computing its reference stay outside."""
    try:
        yield
    except Exception as error:
        # With no tuning left to blame, an error is the machine's, and the launcher knows what to do about those.
        if any(path) and not _is_beside_the_point(error):
            raise _failure(error, rank) from error
        raise


def blaming_the_compiler(work: Callable[..., None], *arguments: Any) -> None:
    """For the work itself, whose last argument is the rank. It meets shapes that the trial did not."""
    try:
        work(*arguments)
    except Exception as error:
        if isinstance(error, FastPathFailed) or type(error).__module__.startswith(_COMPILERS):
            raise _failure(error, arguments[-1]) from error
        raise


def _is_beside_the_point(error: Exception) -> bool:
    """The network failed, or the request is wrong. An OSError counts, as the compiler writes files."""
    return is_of_a_collective(error) or (is_expected(error) and not isinstance(error, FastPathFailed | OSError))


def _failure(error: Exception, rank: Rank) -> FastPathFailed:
    return FastPathFailed(f"on rank {rank.index}, {explain(error)}")
