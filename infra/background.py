"""Threads that keep a device from waiting for its input or its output."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


def prefetch[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], *, threads: int, depth: int
) -> Iterator[Result]:
    """`map`, in order, with up to `depth` results prepared before they are asked for."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def one_behind[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Each item only once the next has been made."""
    held: list[Item] = []
    for item in items:
        yield from held
        held = [item]
    yield from held


class BackgroundWorker:
    """Runs one job at a time behind the caller's back. A job's failure is raised by the next call, or on leaving."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._job: Future[None] | None = None

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        self._job = self._pool.submit(job)

    def poll(self) -> None:
        if self._job and self._job.done():
            self.wait()

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self._pool.shutdown()
        self.wait()
