"""The report's CSV: a row for each score, and one for each run that has none."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from pipeline.identity.differences import flatten
from pipeline.results.measurements import History
from pipeline.results.runs import Run

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_csv(histories: Sequence[History]) -> bytes:
    rows: list[dict[str, Any]] = []
    for history, own in zip(histories, _settings([history.run for history in histories]), strict=True):
        model = history.run.cost
        losses = {row["step"]: row["loss"] for row in history.log}
        for each in history.measurements:
            paper = {f"paper_{key}": value for key, value in each.paper.items()}
            loss = {"loss": losses.get(each.score.step)}
            how = {"sample_seed" if key == "seed" else key: value for key, value in each.conditions.items()}
            rows.append(own | each.axes | loss | each.score.values | paper | how)
        if not history.measurements:
            step = max(losses, default=0)
            size = {"gflops": model.gflops, "parameters": model.parameters}
            rows.append(own | {"step": step} | size | {"loss": losses.get(step)})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="replace")  # without the mark, Excel garbles accents


def _settings(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return for each run its name, its seed, and every setting that a sweep varies or that differs among the runs."""
    tables = []
    for run in runs:
        assert run.settings
        model = (
            {"langdit": run.settings["model"] | run.settings["objective"]}
            if "objective" in run.settings
            else {"model": run.settings["model"]}
        )
        tables.append(flatten(model | {"train": run.settings["train"]}) | run.changes)
    swept = {key for run in runs for key in run.changes}
    keys = dict.fromkeys(key for table in tables for key in table)
    shown = [key for key in keys if key in swept or len({repr(each[key]) for each in tables if key in each}) > 1]
    return [
        {"run": run.name, "seed": table["train.seed"]} | {key: table.get(key) for key in shown}
        for run, table in zip(runs, tables, strict=True)
    ]


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name such as =1+1."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
