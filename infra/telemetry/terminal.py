"""Messages and progress bars, on stderr. Standard output is kept for results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

LOG_LINE_SECONDS = 30


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress(label: str, total: int, *, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Give a function to report finished items to. A terminal gets a bar; a log file gets a line now and then."""
    console = Console(stderr=True)
    columns = (TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    as_bar = show and console.is_terminal
    start = last_line = time.monotonic()
    done = 0.0
    with Progress(*columns, console=console, transient=True, disable=not as_bar, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)

        def advance(items: float) -> None:
            nonlocal done, last_line
            done += items
            bar.update(task, completed=done)
            if show and not as_bar and done and (now := time.monotonic()) - last_line > LOG_LINE_SECONDS:
                last_line = now
                say(f"{label}: {done:,.0f} of {total:,}, {duration((now - start) * (total - done) / done)} left")

        yield advance
    if show:
        seconds = time.monotonic() - start
        say(f"{label}: {total:,} in {duration(seconds)}, {total / seconds:,.1f} a second")
