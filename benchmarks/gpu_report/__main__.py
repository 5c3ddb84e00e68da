import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

from benchmarks.case import ON_GPU, Case
from benchmarks.gpu_report import markdown
from benchmarks.gpu_report.parts import Runner, Tested, Timed
from infra.devices import Hardware, cpu_cores
from infra.errors import Fault, Stopped, UserError, exit_status, explain
from infra.launch import stop
from infra.telemetry.terminal import say

GIGABYTES = {
    "tests": 12,
    "train": 48,
    "sample": 8,
    "encode": 12,
    "decode": 18,
    "train-text": 32,
    "sample-text": 13,
    "speedrun": 50,
}
"""The estimated GPU memory of each part. A benchmark's figure covers our run and the baseline's, which coexist."""
_REHEARSAL = Case("S/4", batch=2, size=32, steps=3, count=8, text_shape=(2, 64, 16), text_batch=4, vocabulary=2048)
_SECONDS_TO_START_AND_WRITE = 20
_PATIENCE = 0.45
"""The fraction of the time limit for which one part may block the other parts that run with it."""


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
        raise UserError(f"There is no part {min(unknown)}. Choose from {', '.join(GIGABYTES)}.")
    start, described, workers = time.monotonic(), markdown.machine(), max(2, cpu_cores() // 2)
    case = replace(Case() if ON_GPU else _REHEARSAL, random_vae=True, kernels=kernels, fp8=fp8)
    tested: list[Tested] = []
    timed: dict[str, Timed] = {}

    def write(*, is_whole: bool = False) -> None:
        rows = [timed[name] for name in GIGABYTES if name in timed]
        out.write_text(markdown.page(described, tested, rows, time.monotonic() - start, is_whole=is_whole))

    def run(part: str) -> None:
        if part == "tests":
            tested[:] = runner.test(keyword, workers)
        else:
            timed[part] = runner.time_row(part, case)

    write()
    # By default, every process would start one compile worker per core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, cpu_cores() // 4)))
    with TemporaryDirectory(prefix="dit-report-") as scratch, ThreadPoolExecutor(len(GIGABYTES)) as pool:
        runner = Runner(Path(scratch), start + 60 * minutes - _SECONDS_TO_START_AND_WRITE, _PATIENCE * 60 * minutes)
        try:
            for wave in _waves(list(dict.fromkeys(parts))):
                say(f"Running {', '.join(wave)}.")
                for done in as_completed([pool.submit(run, part) for part in wave]):
                    done.result()
                    write()
            for name, _, ended in list(timed.values()):
                if ON_GPU and "out of memory" in ended.log and time.monotonic() < runner.deadline:
                    say(f"Running {name} again, alone.")
                    pool.submit(run, name).result()
            tested[:] = pool.submit(runner.finish_tests, tested, workers).result()
        finally:
            runner.stop()
    write(is_whole=True)
    if failed := markdown.problems(tested, list(timed.values())):
        raise Fault(f"{len(failed)} of the parts failed, such as {failed[0]}. {out} says how.")
    say(f"Nothing failed. The report is {out}.")


def _waves(parts: Sequence[str]) -> Iterator[list[str]]:
    """Group the parts into waves that fit in GPU memory together. A rehearsal on a CPU assumes an 80 GB GPU."""
    room, wave = 0.9 * (Hardware.here().memory_bytes or 80 * 2**30) / 1e9, list[str]()
    for part in parts:
        if wave and sum(GIGABYTES[each] for each in [*wave, part]) > room:
            yield wave
            wave = []
        wave.append(part)
    yield wave


if __name__ == "__main__":
    stop.listen()
    try:
        tyro.cli(main, prog="python -m benchmarks.gpu_report")
    except Stopped:
        sys.exit("Stopped on request. The report holds the parts that were done.")
    except (UserError, Fault, OSError) as error:
        say(explain(error))
        sys.exit(exit_status(error))
