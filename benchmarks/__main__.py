from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import torch
import tyro

from benchmarks import stages
from benchmarks.accuracy import latent_accuracy
from benchmarks.case import ON_GPU, Case
from infra.devices import cpu_cores

TIMED = {"train": stages.train, "sample": stages.sample, "encode": stages.encode, "read": stages.read}
Name = Literal["train", "sample", "encode", "read", "accuracy"]


def main(names: tuple[Name, ...] = (), /, case: Annotated[Case, tyro.conf.arg(name="")] = Case()) -> None:  # noqa: B008
    """Time stages beside their baselines, and print a Markdown table. Default: all but `accuracy`."""
    if "accuracy" in names and not case.source:
        raise SystemExit("`accuracy` needs real photographs. Give --source.")
    hardware = torch.cuda.get_device_name() if ON_GPU else f"{cpu_cores()} CPU cores"
    lines = [f"{hardware}, torch {torch.__version__}", "", "| Work, a second | Ours | Baseline | Ratio | Baseline is |"]
    lines.append("|---|--:|--:|--:|---|")
    for name in names or TIMED:
        with TemporaryDirectory(prefix="dit-bench-") as scratch:
            if name in TIMED:
                for work, ours, baseline, baseline_name in TIMED[name](case, Path(scratch)):
                    lines.append(
                        f"| {work} | {ours:,.2f} | {baseline:,.2f} | {ours / baseline:.2f}x | {baseline_name} |"
                    )
            elif case.source:
                lines += ["", latent_accuracy(case, case.source, Path(scratch))]
    print("\n".join(lines))


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks")
