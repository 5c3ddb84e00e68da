from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import torch
import tyro

from benchmarks import overheads, stages, text
from benchmarks.accuracy import latent_accuracy
from benchmarks.case import ON_GPU, Case
from benchmarks.text_quality import text_quality
from infra.devices import cpu_cores

TIMED = {"train": stages.train, "sample": stages.sample, "encode": stages.encode, "read": stages.read}
TIMED |= {"train-text": text.train_text, "sample-text": text.sample_text, "tokenize": text.tokenize}
OVERHEADS = {name: getattr(overheads, name) for name in ("telemetry", "checkpoint", "s3", "answers")}
NOTES = {"accuracy": latent_accuracy, "text-quality": text_quality}
Name = Literal[
    "train",
    "sample",
    "encode",
    "read",
    "train-text",
    "sample-text",
    "tokenize",
    "accuracy",
    "text-quality",
    "telemetry",
    "checkpoint",
    "s3",
    "answers",
]


def main(names: tuple[Name, ...] = (), /, case: Annotated[Case, tyro.conf.arg(name="")] = Case()) -> None:  # noqa: B008
    """Time stages beside their baselines, and print a Markdown table. Default: all that have a baseline."""
    if NOTES.keys() & set(names) and not case.source:
        raise SystemExit("`accuracy` needs real photographs, and `text-quality` real text. Give --source.")
    if "s3" in names and not case.s3:
        raise SystemExit("`s3` needs a bucket. Give --s3 s3://bucket/folder.")
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{cpu_cores()} CPU cores"
    compared, costs, notes = [], [], []
    for name in names or TIMED:
        with TemporaryDirectory(prefix="dit-bench-") as scratch:
            if name in TIMED:
                for work, ours, baseline, baseline_name in TIMED[name](case, Path(scratch)):
                    compared.append(
                        f"| {work} | {ours:,.2f} | {baseline:,.2f} | {ours / baseline:.2f}x | {baseline_name} |"
                    )
            elif name in OVERHEADS:
                costs += [f"| {what} | {figure} |" for what, figure in OVERHEADS[name](case, Path(scratch))]
            elif case.source:
                notes.append(NOTES[name](case, case.source, Path(scratch)))
    print(f"{hardware}, torch {torch.__version__}")
    for head, lines in (
        ("| Work, a second | Ours | Baseline | Ratio | Baseline is |\n|---|--:|--:|--:|---|\n", compared),
        ("| Cost | Measured |\n|---|--:|\n", costs),
        ("", notes),
    ):
        if lines:
            print(f"\n{head}" + "\n".join(lines))


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks")
