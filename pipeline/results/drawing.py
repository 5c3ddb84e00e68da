"""Render figures and samples as images to embed in the report."""

import base64
import io
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from PIL import Image

from infra.storage.files import Location, read_json
from infra.telemetry.terminal import printable
from pipeline.folders.manifests import MANIFEST
from pipeline.results.figures import Figure
from pipeline.shards import texts
from pipeline.shards.images import PREVIEW

_STYLE = {
    "svg.fonttype": "none",  # let the browser draw the text, so that names in any script work
    "svg.hashsalt": "",
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MARKERS = "osD^v"
_MOST_LEGEND_ROWS = 16
_STRIP_IMAGES = 8
_LARGEST_THUMBNAIL = 128


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def draw(figure: Figure, runs: Sequence[str]) -> str:
    """Draw a figure as an SVG data URL. A run's index in `runs` sets its colour, which is the same in every figure."""
    import matplotlib
    from matplotlib.figure import Figure as Canvas
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas = Canvas(figsize=(6, 3.6), layout="constrained")
        axes, handles, labels = canvas.subplots(), [], []
        for run, points, paper in figure.series:
            number = runs.index(run)
            colour = matplotlib.colormaps["tab10"](number % 10)
            marker = _MARKERS[number // 10 % len(_MARKERS)] if figure.marked or len(points) == 1 else ""
            dashes = "-" if number // 10 % 2 == 0 else "--"
            x, y = zip(*points, strict=True)
            handles += axes.plot(x, y, dashes if len(x) > 1 else "", color=colour, marker=marker, ms=5, lw=1.2)
            labels.append(printable(run if len(run) <= 28 else f"{run[:13]}…{run[-14:]}"))
            for point in paper:
                axes.plot(*point, "x", color=colour, ms=8)
        for name, hours, score in figure.published:
            axes.plot(hours, score, "x", color="grey", ms=6)
            axes.annotate(name, (hours, score), (4, 3), textcoords="offset points", color="grey", fontsize=7)
        del handles[_MOST_LEGEND_ROWS:], labels[_MOST_LEGEND_ROWS:]
        if any(series.paper for series in figure.series):
            handles.append(Line2D([], [], color="black", marker="x", linestyle=""))
            labels.append("the paper")
        if figure.published:
            handles.append(Line2D([], [], color="grey", marker="x", linestyle=""))
            labels.append("published by others")
        if figure.log_x:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
            axes.xaxis.set_minor_formatter(NullFormatter())
        engineering = EngFormatter(sep="")
        axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x < 1000 else engineering(x) if x < 1e9 else f"{x:.0e}")
        if not figure.marked:  # clip the y-axis, or the high early losses would flatten the rest of the curve
            values = sorted(y for series in figure.series for _, y in series.points)
            if (top := values[int(0.97 * len(values))]) > values[0]:
                axes.set_ylim(values[0] - 0.05 * (top - values[0]), top + 0.15 * (top - values[0]))
        axes.set(xlabel=figure.x_title, ylabel=figure.y_title)
        axes.grid(alpha=0.25)
        for text in canvas.legend(handles, labels, loc="outside right upper", frameon=False).get_texts():
            text.set_parse_math(False)
        canvas.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return data_url("image/svg+xml", svg.getvalue())


class Strip(NamedTuple):
    folder: str
    settings: dict
    image: str = ""
    text: str = ""


def strip(samples: Location) -> Strip | None:
    """Show the first samples in a row. Sample i has the same noise and label in every folder with the same seed."""
    with suppress(FileNotFoundError):
        if manifest := read_json(samples / MANIFEST, None):
            if manifest["kind"] == "texts":
                return Strip(samples.name, manifest["settings"], text=(samples / texts.PREVIEW).read_bytes().decode())
            preview, size = Image.open(io.BytesIO((samples / PREVIEW).read_bytes())), manifest["settings"]["size"]
            count = min(_STRIP_IMAGES, manifest["count"], preview.width * preview.height // size**2)
            columns = preview.width // size
            side = min(size, _LARGEST_THUMBNAIL)
            row = Image.new("RGB", (_STRIP_IMAGES * side, side), "white")
            for index in range(count):
                left, top = index % columns * size, index // columns * size
                row.paste(preview.crop((left, top, left + size, top + size)).resize((side, side)), (index * side, 0))
            kind = "png" if size < _LARGEST_THUMBNAIL else "jpeg"
            row.save(content := io.BytesIO(), kind, quality=90)
            return Strip(samples.name, manifest["settings"], data_url(f"image/{kind}", content.getvalue()))
    return None
