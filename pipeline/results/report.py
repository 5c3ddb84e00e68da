"""Write one self-contained HTML page and a CSV for a run, a sweep or a folder of them."""

from pathlib import Path

import jinja2

from infra.background import prefetch
from infra.errors import Fault, UserError
from infra.storage.files import Location
from infra.telemetry.terminal import say
from pipeline.results.drawing import Strip, data_url, draw, strip
from pipeline.results.figures import figures
from pipeline.results.measurements import History
from pipeline.results.ownership import replace_own, someone_elses, table_beside
from pipeline.results.runs import find_runs
from pipeline.results.scores import are_of
from pipeline.results.spreadsheet import as_csv
from pipeline.results.status import read_statuses, score_form
from pipeline.results.titles import describe_sampling

REPORT = "report.html"
_TEMPLATE = Path(__file__).with_name(REPORT).read_text("utf-8")


def write_report(folder: Location, file: Location | None = None) -> None:
    runs = find_runs(folder)
    file = _free_page([file] if file else [folder / REPORT, folder / f"dit-{REPORT}"])
    statuses = read_statuses(runs, {})
    started = [run for run, status in zip(runs, statuses, strict=True) if status.steps]
    histories = list(prefetch(History.read, started, threads=8, depth=16))
    names, table = [run.name for run in started], as_csv(histories)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    page = environment.from_string(_TEMPLATE).render(
        title=folder.resolve().name,
        statuses=statuses,
        score_form=score_form(statuses),
        sampling=describe_sampling,
        models={run.name: run.cost for run in started},
        figures=[(figure, draw(figure, names)) for figure in figures(histories)],
        measurements=[measurement for history in histories for measurement in history.measurements],
        strips={h.run.name: _strips(h) for h in histories},
        csv=data_url("text/csv", table),
    )
    replace_own(file, page.encode(errors="replace"))
    replace_own(table_beside(file), table)
    say(f"The report is {file}")


def refresh_report(folder: Location) -> None:
    """Write the report after other work. A failure is only printed, so that it cannot lose that work's result."""
    try:
        write_report(folder)
    except (UserError, Fault, OSError) as error:
        say(f"The report is not written. {error}")


def _free_page(choices: list[Location]) -> Location:
    for page in choices:
        if not (taken := someone_elses(page)):
            return page
        problem = f"{taken} is not as dit-suite wrote it, so it is left alone."
        if page != choices[-1]:
            say(problem)
    raise UserError(f"{problem} Move it away, or give `dit report` another --out.")


def _strips(history: History) -> list[Strip]:
    found = prefetch(strip, history.samples, threads=8, depth=16)
    return [each for each in found if each and are_of(history.run.folder, each.settings)]
