"""Which figures a set of runs supports, and their points. These follow the figures of the DiT paper."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from pipeline.results.measurements import History, Measurement

_POINTS_ON_A_CURVE = 300
_ROWS_IN_A_MEAN = 10
_AXES = {
    "step": "Training step",
    "gflops": "Gflops of one forward pass",
    "parameters": "Parameters",
    "training_gflops": "Training compute (Gflops)",
    "sampling_gflops": "Sampling compute for one image (Gflops)",
    "guidance": "Guidance scale",
}
_LINEAR_AXES = ("step", "guidance")


class Series(NamedTuple):
    run: str
    points: list[tuple[float, float]]
    paper: Sequence[tuple[float, float]] = ()


class Figure(NamedTuple):
    y_title: str
    x_title: str
    log_x: bool
    series: list[Series]
    caption: str
    marked: bool = True


def figures(histories: Sequence[History]) -> Iterator[Figure]:
    measurements = [measurement for history in histories for measurement in history.measurements]
    yield from _loss_figures([history for history in histories if history.log])
    if curves := _comparable(measurements, "step", free="step"):
        yield _figure(curves, "step")
        if len(histories) > 1:
            yield _figure(curves, "training_gflops")
    if across := _comparable(measurements, "gflops", free="run"):
        yield _figure(across, "parameters")
        yield from (_figure(across, "gflops", metric) for metric in across[0].score.values)
    if by_steps := _comparable(measurements, "sampling_gflops", free="steps"):
        yield _figure(by_steps, "sampling_gflops", free="steps")
    if guided := _comparable(measurements, "guidance", free="guidance"):
        yield from (_figure(guided, "guidance", metric, free="guidance") for metric in guided[0].score.values)


def _loss_figures(histories: Sequence[History]) -> Iterator[Figure]:
    if not histories:
        return
    curves = []
    for history in histories:
        width = -(-len(history.log) // _POINTS_ON_A_CURVE)
        bins = (history.log[start : start + width] for start in range(0, len(history.log), width))
        curves.append(Series(history.run.name, [(rows[-1]["step"], fmean(r["loss"] for r in rows)) for rows in bins]))
    caption = f"Logged rows, averaged down to at most {_POINTS_ON_A_CURVE} points."
    yield Figure("Loss", _AXES["step"], False, curves, caption, marked=False)
    step = min(history.log[-1]["step"] for history in histories)
    points = []
    for history in histories:
        if rows := [row["loss"] for row in history.log if 0.9 * step <= row["step"] <= step][-_ROWS_IN_A_MEAN:]:
            points.append(Series(history.run.name, [(history.run.model.gflops, fmean(rows))]))
    if len({series.points[0][0] for series in points}) > 1:
        yield Figure("Loss", _AXES["gflops"], True, points, f"Just before step {step:,}, which all runs have reached.")


def _comparable(measurements: Sequence[Measurement], axis: str, free: str) -> list[Measurement]:
    """The largest set that differs in nothing but the run and `free`. Of equal ones, the latest and best sampled."""
    groups: dict[str, list[Measurement]] = defaultdict(list)
    for measurement in measurements:
        held = measurement.conditions | {"step": measurement.score.step, free: None}
        groups[repr(held)].append(measurement)

    def varies(group: list[Measurement]) -> bool:
        if free == "run":
            return len({each.axes[axis] for each in group}) > 1
        return len(group) > len({each.run.name for each in group})

    return max(filter(varies, groups.values()), key=lambda group: (len(group), group[0].order()), default=[])


def _figure(group: list[Measurement], axis: str, metric: str | None = None, free: str | None = None) -> Figure:
    first = group[0]
    metric = metric or first.score.metric
    series: dict[str, tuple[list, list]] = defaultdict(lambda: ([], []))
    for measurement in group:
        for points, values in zip(
            series[measurement.run.name], (measurement.score.values, measurement.paper), strict=True
        ):
            if metric in values:
                points.append((measurement.axes[axis], values[metric]))
    held = first.conditions
    parts = {
        "step": f"step {first.score.step:,}" if len({each.score.step for each in group}) == 1 else "",
        "count": f"{held['count']:,} samples",
        "steps": f"{held['steps']} {held['sampler'].upper()} steps",
        "guidance": f"guidance {held['guidance']:g}",
        "features": f"{held['features']} features",
    }
    caption = ", ".join(text for name, text in parts.items() if text and name != free)
    curves = [Series(name, sorted(ours), theirs) for name, (ours, theirs) in series.items()]
    return Figure(first.score.title(metric), _AXES[axis], axis not in _LINEAR_AXES, curves, f"Held equal: {caption}.")
