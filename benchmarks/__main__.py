from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import tyro

from benchmarks import images, launches, listing, network, overheads, restarts, scores, speedrun, text
from benchmarks.accuracy import latent_accuracy
from benchmarks.case import ON_GPU, SHAPES, Case
from benchmarks.measure import HEADING, cells
from benchmarks.text_quality import text_quality
from infra.devices import cpu_cores


def _by_name(*functions: Callable) -> dict[str, Callable]:
    return {function.__name__.replace("_", "-"): function for function in functions}


COMPARED = _by_name(images.train, images.sample, images.encode, images.decode, images.read)
COMPARED |= _by_name(text.train_text, text.sample_text, text.tokenize, scores.fid, scores.genppl, scores.nll)
COMPARED |= _by_name(restarts.save_and_load, restarts.start_up, speedrun.speedrun)
COSTS = _by_name(overheads.telemetry, overheads.checkpoint, overheads.s3, overheads.answers)
COSTS |= _by_name(scores.precision_recall, network.network, launches.launches, listing.listing)
NOTES = {"accuracy": latent_accuracy, "text-quality": text_quality}
_SIZES = [
    field.name for field in fields(Case) if field.name not in ("fp8", "kernels", "routed", "source", "random_vae", "s3")
]


def main(names: tuple[str, ...] = (), /, case: Annotated[Case, tyro.conf.arg(name="")] = Case()) -> None:  # noqa: B008
    """Time stages beside their baselines, and print Markdown tables. Default: all that have a baseline."""
    if unknown := set(names).difference(COMPARED, COSTS, NOTES):
        raise SystemExit(f"There is no benchmark {min(unknown)}. Choose from {', '.join(COMPARED | COSTS | NOTES)}.")
    if NOTES.keys() & set(names) and not case.source:
        raise SystemExit("`accuracy` needs real photographs, and `text-quality` real text. Give --source.")
    if "s3" in names and not case.s3:
        raise SystemExit("`s3` needs a bucket. Give --s3 s3://bucket/folder.")
    print(f"{torch.cuda.get_device_name() if ON_GPU else f'{cpu_cores()} CPU cores'}, torch {torch.__version__}")
    if compared := [name for name in names or COMPARED if name in COMPARED]:
        print(f"\n{HEADING}")
    for name in compared:
        for shaped, scratch in _runs(name, case):
            for row in COMPARED[name](shaped, scratch):
                print(cells(row), flush=True)
    if costs := [name for name in names if name in COSTS]:
        print("\n| Cost | Measured |\n|---|--:|")
    for name in costs:
        for shaped, scratch in _runs(name, case):
            print(*(f"| {what} | {figure} |" for what, figure in COSTS[name](shaped, scratch)), sep="\n", flush=True)
    for name in filter(NOTES.__contains__, names):
        for shaped, scratch in _runs(name, case):
            print("\n" + NOTES[name](shaped, case.source or Path(), scratch))


def _runs(name: str, case: Case) -> Iterator[tuple[Case, Path]]:
    is_sized = any(getattr(case, size) != getattr(Case, size) for size in _SIZES)
    for shape in [{}] if is_sized else SHAPES.get(name, [{}]):
        with TemporaryDirectory(prefix="dit-bench-") as scratch:
            yield replace(case, **shape), Path(scratch)


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks")
