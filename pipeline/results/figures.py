"""Which figures a set of runs supports, and their points. These follow the figures of the DiT paper."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from pipeline.results.measurements import History, Measurement
from pipeline.results.paper import Published, published_like
from pipeline.results.titles import sampler_title

_POINTS_ON_A_CURVE = 300
_ROWS_IN_A_MEAN = 10
_AXES = {
    "step": "Training step",
    "gflops": "Gflops of one forward pass",
    "parameters": "Parameters",
    "training_gflops": "Training compute (Gflops)",
    "gpu_hours": "GPU-hours of training (on CPUs, hours of a rank)",
    "sampling_gflops": "Sampling compute for one image (Gflops)",
    "guidance": "Guidance scale",
    "ema_width": "Width of the post-hoc EMA, as a share of the run",
}
_LINEAR_AXES = ("step", "guidance", "ema_width")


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
    published: Sequence[Published] = ()


def figures(histories: Sequence[History]) -> Iterator[Figure]:
    measurements = [measurement for history in histories for measurement in history.measurements]
    logged = [history for history in histories if history.log]
    for objective in dict.fromkeys(map(_objective, logged)):  # the losses of different objectives do not compare
        yield from _loss_figures([history for history in logged if _objective(history) == objective], objective)
    yield from _text_figures([each for each in measurements if each.score.is_text])
    measurements = [each for each in measurements if not each.score.is_text]
    scored = dict.fromkeys(each.run.name for each in measurements)
    for figure in _image_figures(measurements, several_runs=len(histories) > 1):
        shown = {series.run for series in figure.series}
        absent = ", ".join(name for name in scored if name not in shown)
        yield figure._replace(caption=f"{figure.caption} No such score: {absent}.") if absent else figure


def _image_figures(measurements: Sequence[Measurement], several_runs: bool) -> Iterator[Figure]:
    if curves := _comparable(measurements, "step", free="step"):
        yield _figure(curves, "step")
        if several_runs:
            yield _figure(curves, "training_gflops")
    if timed := curves or _comparable(measurements, "gpu_hours", free="run") or _among_published(measurements):
        yield _with_published(_figure(timed, "gpu_hours"), timed[0])
    if mixed := _comparable([each for each in measurements if each.axes["ema_width"]], "ema_width", free="ema_width"):
        yield _figure(mixed, "ema_width", free="ema_width")
    if across := _comparable(measurements, "gflops", free="run"):
        yield _figure(across, "parameters")
        yield from (_figure(across, "gflops", metric) for metric in across[0].score.values)
    if by_steps := _comparable(measurements, "sampling_gflops", free="steps"):
        yield _figure(by_steps, "sampling_gflops", free="steps")
    if guided := _comparable(measurements, "guidance", free="guidance"):
        yield from (_figure(guided, "guidance", metric, free="guidance") for metric in guided[0].score.values)


def _among_published(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Even one score is worth a figure, if published ones can stand beside it."""
    return [each for each in measurements if published_like(each.run.settings or {}, each.score)][-1:]


def _with_published(figure: Figure, like: Measurement) -> Figure:
    if not (points := published_like(like.run.settings or {}, like.score)):
        return figure
    note = "The grey crosses are other people's published results on H100 or H800 cards, and were not reproduced."
    return figure._replace(published=points, caption=f"{figure.caption} {note}")


def _objective(history: History) -> str | None:
    """Name the loss, as only losses of one kind compare. The DiT paper's has no name."""
    name, train = history.run.model.objective_name, (history.run.settings or {})["train"]
    terms = [{"ddpm": None, "flow": "flow matching"}.get(name, name)]
    if name != "ddpm":
        terms += ["logit-normal"] * (train.get("times") == "logit-normal") + ["direction"] * bool(
            train.get("direction_loss")
        )
    if train.get("teacher"):
        terms += ["alignment"] * bool(train["alignment_weight"]) + ["class token"] * history.run.model.class_token  # type: ignore[union-attr]
    return ", ".join(filter(None, [*terms, *train.get("auxiliary_losses", ())])) or None


def _text_figures(measurements: Sequence[Measurement]) -> Iterator[Figure]:
    """GenPPL and entropy against step, for each way of sampling. Each formulation has a sampler of its own."""
    groups: dict[str, list[Measurement]] = defaultdict(list)
    for each in measurements:
        is_usual = each.conditions["sampler"] == (
            "ancestral" if each.score.sampling["model"]["formulation"] == "plaid" else "euler"
        )
        groups[repr(each.conditions | {"sampler": is_usual, "scorer_name": None})].append(each)
    for group in groups.values():
        yield from (_figure(group, "step", metric) for metric in ("genppl", "entropy"))


def _loss_figures(histories: Sequence[History], objective: str | None) -> Iterator[Figure]:
    title = f"Loss ({objective})" if objective else "Loss"
    curves = []
    for history in histories:
        width = -(-len(history.log) // _POINTS_ON_A_CURVE)
        bins = (history.log[start : start + width] for start in range(0, len(history.log), width))
        curves.append(Series(history.run.name, [(rows[-1]["step"], fmean(r["loss"] for r in rows)) for rows in bins]))
    caption = f"Logged rows, averaged down to at most {_POINTS_ON_A_CURVE} points."
    yield Figure(title, _AXES["step"], False, curves, caption, marked=False)
    validated = [
        Series(history.run.name, points)
        for history in histories
        if (points := [(row["step"], row["validation_loss"]) for row in history.log if row.get("validation_loss")])
    ]
    if validated:
        caption = "Of the raw weights, on fixed windows and noise."
        yield Figure(f"Validation loss ({objective})", _AXES["step"], False, validated, caption)
    step = min(history.log[-1]["step"] for history in histories)
    losses = []
    for history in histories:
        if rows := [row["loss"] for row in history.log if 0.9 * step <= row["step"] <= step][-_ROWS_IN_A_MEAN:]:
            losses.append(Series(history.run.name, [(history.run.cost.gflops, fmean(rows))]))
    if len({series.points[0][0] for series in losses}) > 1 and not objective:
        yield Figure("Loss", _AXES["gflops"], True, losses, f"Just before step {step:,}, which all runs have reached.")


def _comparable(measurements: Sequence[Measurement], axis: str, free: str) -> list[Measurement]:
    """The largest set that differs in nothing but the run and `free`. Of equal ones, the latest and best sampled."""
    groups: dict[str, list[Measurement]] = defaultdict(list)
    decoders = {each.conditions["decoder"].rpartition("/")[2]: each.decoder for each in measurements if each.decoder}
    for measurement in measurements:
        held = measurement.conditions | {
            "step": measurement.score.step,
            "reference": None,
            free: None,
        }  # its fingerprint is there
        held["decoder"] = measurement.decoder or decoders.get(str(held["decoder"]).rpartition("/")[2], held["decoder"])
        if free == "run" and measurement.run.settings:  # equally many images seen
            held["step"] = measurement.score.step * measurement.run.settings["train"]["global_batch"]
        if held["guidance"] == 1:  # how it would have been guided makes no difference
            held |= dict.fromkeys(("guided_channels", "guidance_interval", "guide", "guide_model", "guide_step"))
        if held["sampler"] in ("ddpm", "euler"):  # Each objective has a default sampler of its own.
            held["sampler"] = None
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
    samplers = " or ".join(sorted({sampler_title(each.conditions["sampler"]) for each in group}))
    parts = {
        "step": f"step {first.score.step:,}" if len({each.score.step for each in group}) == 1 else "",
        "count": f"{held['count']:,} samples",
        "steps": f"{held['steps']} steps" if first.score.is_text else f"{held['steps']} {samplers} steps",
    }
    if first.score.is_text:
        parts["scorer"] = f"temperature {held['temperature']:g}, scored by {held['scorer_name'].split('/')[-1]}"
    else:
        parts |= {"guidance": f"guidance {held['guidance']:g}", "features": f"{held['features']} features"}
    caption = ", ".join(text for name, text in parts.items() if text and name != free)
    curves = [Series(name, sorted(ours), theirs) for name, (ours, theirs) in series.items()]
    return Figure(first.score.title(metric), _AXES[axis], axis not in _LINEAR_AXES, curves, f"Held equal: {caption}.")
