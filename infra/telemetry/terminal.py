"""Messages and progress bars, on stderr. Standard output is kept for results."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from infra.telemetry import gauges

LOG_LINE_SECONDS = 30


def say(message: str) -> None:
    sys.stderr.write(f"{message}\n")  # one write, so that two jobs' lines stay whole; Ray Train replaces `print`
    sys.stderr.flush()


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress(label: str, total: int, *, show: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that counts finished items. A terminal gets a bar, and a log file gets a line now and then."""
    from rich.console import Console  # imported late, as most processes show no progress
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    as_bar = show and console.is_terminal
    start = last_line = time.monotonic()
    done = 0.0
    gauges.note_progress(done, total)
    with Progress(*columns, console=console, transient=True, disable=not as_bar, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)

        def advance(items: float) -> None:
            nonlocal done, last_line
            done += items
            gauges.note_progress(done, total)
            bar.update(task, completed=done)
            if show and not as_bar and done and (now := time.monotonic()) - last_line > LOG_LINE_SECONDS:
                last_line = now
                say(f"{label}: {done:,.0f} of {total:,}, {duration((now - start) * (total - done) / done)} left")

        yield advance
    if show:
        seconds = time.monotonic() - start
        say(f"{label}: {total:,} in {duration(seconds)}, {total / seconds:,.1f} a second")


def printable(text: str) -> str:
    """Escape control characters, so that the terminal shows them and does not obey them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """`align` has a < or a > for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, row, align, widths)).rstrip() for row in cells)
