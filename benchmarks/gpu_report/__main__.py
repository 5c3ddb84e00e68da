import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

from benchmarks.case import ON_GPU, Case
from benchmarks.gpu_report import markdown
from benchmarks.gpu_report.parts import Runner, Tested, Timed
from infra.devices import Hardware, cpu_cores
from infra.telemetry.terminal import say

GIGABYTES = {"tests": 12, "train": 48, "sample": 8, "encode": 12, "decode": 18, "train-text": 32, "sample-text": 13}
"""The parts, with estimates of the GPU memory that each takes: a row's two sides are there together."""
_REHEARSAL = Case("S/8", batch=2, size=32, steps=3, count=8, text_shape=(2, 64, 16), text_batch=4, vocabulary=2048)
_SECONDS_TO_START_AND_WRITE = 20


def main(
    parts: tuple[str, ...] = tuple(GIGABYTES),
    /,
    out: Path = Path("gpu-report.md"),
    minutes: float = 8 if ON_GPU else 30,
    keyword: str = "",
    kernels: bool = True,
    fp8: bool = False,
) -> None:
    """Run the GPU tests, time the main benchmarks, and write one Markdown file. Without a GPU, rehearse that.

    Args:
        parts: Which to run.
        out: The report.
        minutes: What is not done by then is stopped, and reported as that.
        keyword: Run only the tests that match, as pytest's -k.
        kernels: Time our side with the Triton kernels.
        fp8: Train and sample in fp8.
    """
    if unknown := set(parts) - GIGABYTES.keys():
        raise SystemExit(f"There is no part {min(unknown)}. Choose from {', '.join(GIGABYTES)}.")
    start, described = time.monotonic(), markdown.machine()
    case = replace(Case() if ON_GPU else _REHEARSAL, random_vae=True, kernels=kernels, fp8=fp8)
    tested: list[Tested] = []
    timed: list[Timed] = []
    out.write_text(markdown.page(described, tested, timed, 0).replace("Nothing failed.", "It has not finished."))
    # Each process would start a compiler for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, cpu_cores() // 4)))
    with TemporaryDirectory(prefix="dit-report-") as scratch, ThreadPoolExecutor(len(GIGABYTES)) as pool:
        runner = Runner(Path(scratch), start + 60 * minutes - _SECONDS_TO_START_AND_WRITE)
        try:
            for wave in _waves(list(dict.fromkeys(parts))):
                say(f"Running {', '.join(wave)}.")
                tests = pool.submit(runner.test, keyword, max(2, cpu_cores() // 2)) if "tests" in wave else None
                timed += pool.map(lambda name: runner.time_row(name, case), [x for x in wave if x != "tests"])
                tested += tests.result() if tests else []
            for number, each in enumerate(timed):
                if ON_GPU and "out of memory" in each.ended.log and time.monotonic() < runner.deadline:
                    say(f"Running {each.name} again, alone.")
                    timed[number] = runner.time_row(each.name, case)
        finally:
            runner.stop()
    out.write_text(markdown.page(described, tested, timed, time.monotonic() - start))
    if failed := markdown.problems(tested, timed):
        raise SystemExit(f"{len(failed)} parts failed, such as {failed[0]}. {out} says how.")
    say(f"Nothing failed. The report is {out}.")


def _waves(parts: Sequence[str]) -> Iterator[list[str]]:
    """As many at once as fit. A rehearsal takes the waves of an 80 GB card."""
    room, wave = 0.9 * (Hardware.here().memory_bytes or 80 * 2**30) / 1e9, list[str]()
    for part in parts:
        if wave and sum(GIGABYTES[each] for each in [*wave, part]) > room:
            yield wave
            wave = []
        wave.append(part)
    yield wave


if __name__ == "__main__":
    tyro.cli(main, prog="python -m benchmarks.gpu_report")
