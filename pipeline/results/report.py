"""One self-contained HTML page for a run, a sweep or a folder of them, and its CSV."""

from contextlib import suppress
from pathlib import Path

import jinja2

from infra.background import ahead
from infra.errors import Fault, UserError
from infra.storage.files import Location, write_bytes
from infra.telemetry.terminal import say
from pipeline.results.drawing import data_url, draw, strip
from pipeline.results.figures import figures
from pipeline.results.measurements import History
from pipeline.results.runs import find_runs
from pipeline.results.spreadsheet import as_csv
from pipeline.results.status import read_statuses
from pipeline.results.titles import describe_sampling

REPORT = "report.html"
_TEMPLATE = Path(__file__).with_name(REPORT).read_text("utf-8")


def write_report(folder: Location, file: Location) -> None:
    runs = find_runs(folder)
    statuses = read_statuses(runs, {})
    started = [run for run, status in zip(runs, statuses, strict=True) if status.steps]
    histories = list(ahead(History.read, started, threads=8, depth=16))
    names, table = [run.name for run in started], as_csv(histories)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(_TEMPLATE).render(
        title=folder.resolve().name,
        statuses=statuses,
        sampling=describe_sampling,
        models={run.name: run.model for run in started},
        figures=[(figure, draw(figure, names)) for figure in figures(histories)],
        measurements=[measurement for history in histories for measurement in history.measurements],
        strips={h.run.name: list(filter(None, ahead(strip, h.samples, threads=8, depth=16))) for h in histories},
        csv=data_url("text/csv", table),
    )
    _write_if_changed(file, page.encode(errors="replace"))
    _write_if_changed(file.with_name(f"{file.name.removesuffix(file.suffix)}.csv"), table)


def refresh_report(folder: Location) -> None:
    """After other work, whose result must not be lost to a failure here."""
    try:
        write_report(folder, folder / REPORT)
        say(f"The report is {folder / REPORT}")
    except (UserError, Fault, OSError) as error:
        say(f"The report is not written. {error}")


def _write_if_changed(file: Location, content: bytes) -> None:
    with suppress(FileNotFoundError):
        if file.read_bytes() == content:
            return
    write_bytes(file, content)
