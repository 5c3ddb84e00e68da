"""The commands that show the state and results of runs."""

import json
from typing import Annotated

from pydantic import Field

from infra.errors import UserError
from pipeline.cli.base import Command
from pipeline.cli.flags import POSITIONAL
from pipeline.results.runs import find_runs
from pipeline.results.status import not_yet_runs, read_statuses, slurm_queue, status_table
from pipeline.settings.base import AnyPath
from pipeline.settings.site import Site


class Looking(Command):
    folder: Annotated[AnyPath | None, POSITIONAL] = None
    """A run, a sweep, or a folder of them. Default: the site's runs folder."""


class Status(Looking):
    """Show where each run stands: state, step, rate, time left and last score.

    Example: dit status runs/scaling
    """

    as_json: bool = Field(False, alias="json")
    """Print a JSON list."""

    def run(self, site: Site) -> None:
        folder, jobs = self.folder or site.runs, slurm_queue()
        runs = find_runs(folder, required=not not_yet_runs(jobs, [], []))
        statuses = read_statuses(runs, jobs)
        if not (self.folder and runs):
            statuses += not_yet_runs(jobs, runs, statuses)
        print(json.dumps([status._asdict() for status in statuses]) if self.as_json else status_table(statuses))


class Report(Looking):
    """Write one self-contained page of curves, scores and samples, and a CSV beside it.

    Example: dit report runs/scaling
    """

    out: AnyPath | None = None
    """The page. Default: FOLDER/report.html."""

    def run(self, site: Site) -> None:
        from pipeline.results.report import REPORT, write_report

        folder = self.folder or site.runs
        if self.out and self.out.suffix not in (".html", ".htm"):
            raise UserError(f"--out names the page, so it must end in .html, as {self.out / REPORT} does.")
        write_report(folder, self.out)
