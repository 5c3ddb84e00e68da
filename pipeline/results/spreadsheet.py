"""The report's CSV: a row for each score, and one for each run that has none."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from pipeline.results.measurements import History

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_csv(histories: Sequence[History]) -> bytes:
    rows: list[dict[str, Any]] = []
    for history in histories:
        name, model = history.run.name, history.run.model
        losses = {row["step"]: row["loss"] for row in history.log}
        for each in history.measurements:
            paper = {f"paper_{key}": value for key, value in each.paper.items()}
            loss = {"loss": losses.get(each.score.step)}
            rows.append({"run": name} | each.axes | loss | each.score.values | paper | each.conditions)
        if not history.measurements:
            step = max(losses, default=0)
            size = {"gflops": model.gflops, "parameters": model.parameters}
            rows.append({"run": name, "step": step} | size | {"loss": losses.get(step)})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _as_text(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", errors="replace")  # without the mark, Excel garbles accents


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a name such as =1+1."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS) else value
