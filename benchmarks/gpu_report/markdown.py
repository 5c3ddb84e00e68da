"""Render the report for a bug report. It names hardware and versions, but no host name or environment variable."""

import platform
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import torch

from benchmarks.case import ON_GPU
from benchmarks.gpu_report.parts import ROOT, Tested, Timed
from benchmarks.measure import HEADING, Side, cells
from infra.devices import cpu_cores

_LAST_LINES = 40


def machine() -> str:
    facts = {
        "Device": torch.cuda.get_device_name() if ON_GPU else "none: this is a rehearsal on the CPU",
        "Driver": _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "CPU cores": cpu_cores(),
        "Commit": _output("git", "-C", str(ROOT), "describe", "--always", "--dirty"),
        "Python": platform.python_version(),
        "torch": f"{torch.__version__}, for CUDA {torch.version.cuda}",
    }
    for library in ("triton", "deepspeed", "diffusers"):
        with suppress(PackageNotFoundError):
            facts[library] = version(library)
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {fact} |" for name, fact in facts.items() if fact)])


def problems(tested: Sequence[Tested], timed: Sequence[Timed]) -> list[str]:
    failed = [test.name for test in tested if test.outcome in ("failed", "unfinished")]
    return failed + [each.name for each in timed if _has_problem(each)]


def page(described: str, tested: Sequence[Tested], timed: Sequence[Timed], seconds: float, *, is_whole: bool) -> str:
    found = problems(tested, timed)
    summary = f"**{len(found)} of its parts failed.**" if found else "Nothing failed."
    summary = summary if is_whole else "**It has not run to its end.**"
    paragraphs = ["# GPU report", f"{summary} It took {seconds:.0f} s.", described, *_tests(tested), *_speed(timed)]
    return "\n\n".join(paragraphs) + "\n"


def _tests(tested: Sequence[Tested]) -> Iterator[str]:
    counts = Counter(test.outcome for test in tested)
    yield "## Tests"
    yield ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped", "unfinished")) + "."
    for test in tested:
        if test.outcome != "passed":
            yield f"- `{test.name}`: {test.outcome}."
        if test.details:
            yield _block(test.details)


def _speed(timed: Sequence[Timed]) -> Iterator[str]:
    yield "## Speed"
    yield "\n".join([HEADING, *(cells(each.row) for each in timed if each.row)])
    for each in timed:
        yield f"### {each.row.work if each.row else each.name}"
        if each.ended.problem:
            yield f"**It {each.ended.problem}.**"
        if _has_problem(each):
            yield _block(each.ended.log)
        elif checked := re.findall(r"^Passed, after .*", each.ended.log, re.MULTILINE):
            yield f"Self-check, beside the other parts: {checked[-1]}"
        for title, side in (("Ours", each.row.ours), ("Baseline", each.row.baseline)) if each.row else ():
            yield _block(side.failure) if side.failure else _kernels(title, side)


def _has_problem(timed: Timed) -> bool:
    if timed.ended.problem or not timed.row:
        return True
    return bool(timed.row.ours.failure or timed.row.baseline.failure) or "All ranks step down" in timed.ended.log


def _kernels(title: str, side: Side) -> str:
    rows = (
        f"| `{re.sub(r'[|`]', ' ', name[:110])}` | {calls:,} | {milliseconds:,.2f} | {share:.1%} |"
        for name, calls, milliseconds, share in side.kernels
    )
    return "\n".join([f"| {title}: costliest kernels | Calls | ms | Share |", "|---|--:|--:|--:|", *rows])


def _block(text: str) -> str:
    """Format the end of a log as an indented code block, which no text in the log can close, unlike a fence."""
    return "\n".join(["<!-- log -->", "", *(f"    {line[:400]}" for line in text.splitlines()[-_LAST_LINES:])])


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.partition("\n")[0]
    return ""
