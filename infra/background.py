"""Threads that keep a device from waiting for its input or its output."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Thread
from typing import Self


def prefetch[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], *, threads: int, depth: int
) -> Iterator[Result]:
    """Map in order, with up to `depth` results prepared ahead. `Executor.map` can do that only from Python 3.14."""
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
    """Yield each item only once the next one has been made."""
    held: list[Item] = []
    for item in items:
        yield from held
        held = [item]
    yield from held


def in_thread[Result](function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """Call `function` in a daemon thread. Unlike a ThreadPoolExecutor's, it cannot hold up the process's exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


class BackgroundWorker:
    """Runs one job at a time in a thread. A job's error is raised by the next call, or when the block is left."""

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
