"""Run each part of the report in its own processes, so that a crash or a hang affects only that part."""

import os
import pickle
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from benchmarks import turns
from benchmarks.case import ON_GPU, Case
from benchmarks.measure import Row

ROOT = Path(__file__).parents[2]
_TIME_WAS_UP = "was stopped, as the time was up"
_PYTEST = ("pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", *["--rehearse"] * (not ON_GPU))


class Ended(NamedTuple):
    problem: str | None
    log: str


class Timed(NamedTuple):
    name: str
    row: Row | None
    ended: Ended


class Tested(NamedTuple):
    name: str
    outcome: str
    """One of "passed", "skipped", "failed" and "unfinished"."""
    details: str = ""


@dataclass
class Runner:
    scratch: Path
    deadline: float
    patience: float
    """For how many seconds one part may block the others from being timed."""
    _running: set[int] = field(default_factory=set)

    def time_row(self, name: str, case: Case) -> Timed:
        (order := self.scratch / f"{name}.order").write_bytes(pickle.dumps((name, case)))
        ended = self._run(name, self.deadline, "benchmarks.gpu_report.row", str(order))
        result = order.with_suffix(".row")
        return Timed(name, pickle.loads(result.read_bytes()) if result.exists() else None, ended)

    def test(self, keyword: str, workers: int) -> list[Tested]:
        """Run as many tests as fit in `patience` seconds, and mark the rest as unfinished."""
        until = time.monotonic() + self.patience
        with turns.preparing(self._lock):
            listed = self._run("tests", until, *_PYTEST, "-k", keyword, "--collect-only")
            if listed.problem:
                return [Tested("collecting the tests", "failed", f"It {listed.problem}.\n{listed.log}")]
            names = [line for line in listed.log.splitlines() if line.startswith("tests/") and "::" in line]
            return self._test_all(names, workers, until)

    def finish_tests(self, tested: list[Tested], workers: int) -> list[Tested]:
        """Run the unfinished tests in the time that is left after the other parts."""
        left = [test.name for test in tested if test.outcome == "unfinished" and time.monotonic() < self.deadline]
        return sorted([test for test in tested if test.name not in left] + self._test_all(left, workers, self.deadline))

    def stop(self) -> None:
        self.deadline = 0
        for group in list(self._running):
            _kill(group)

    def _test_all(self, names: list[str], workers: int, until: float) -> list[Tested]:
        with ThreadPoolExecutor(workers) as pool:
            shares = pool.map(lambda worker: self._test_share(names[worker::workers], until), range(workers))
            return sorted(test for share in shares for test in share)

    def _test_share(self, names: list[str], until: float) -> list[Tested]:
        """Run these tests, and start a new process after each failure, which may have broken the CUDA context."""
        tested: list[Tested] = []
        while left := names[len(tested) :]:
            label = f"tests-{uuid.uuid4().hex[:6]}"
            report = self.scratch / f"{label}.xml"
            flags = ("-vv", "-x", "--tb=short", f"--basetemp={self.scratch / label}")
            ended = self._run(label, until, *_PYTEST, *flags, f"--junitxml={report}", *left)
            cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
            found = [_outcome(name, case) for name, case in zip(left, cases, strict=False)]
            if not found:  # a killed process writes no XML report, so read its progress from the log
                for name in left:
                    words = [word for word in ("PASSED", "SKIPPED") if f"{name} {word}" in ended.log]
                    if not words:
                        outcome = "unfinished" if ended.problem == _TIME_WAS_UP else "failed"
                        found.append(Tested(name, outcome, ended.log and f"{ended.log}\nIts process {ended.problem}."))
                        break
                    found.append(Tested(name, words[0].lower()))
            tested += found
        return tested

    @property
    def _lock(self) -> str:
        return str(self.scratch / "turns")

    def _run(self, label: str, until: float, *module: str) -> Ended:
        if time.monotonic() > (until := min(until, self.deadline)):
            return Ended(_TIME_WAS_UP, "")
        (site := self.scratch / "site.yaml").touch()
        own: dict[str, object] = {"DIT_SITE": site, "XDG_CACHE_HOME": self.scratch / "cache", "TMPDIR": self.scratch}
        own |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", turns.LOCK_VARIABLE: self._lock}
        own[turns.PATIENCE_VARIABLE] = self.patience
        own["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        with (log := self.scratch / f"{label}.log").open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", *module],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=ROOT,
                env=os.environ | {name: str(value) for name, value in own.items()},
                start_new_session=True,
            )
        self._running.add(process.pid)
        try:
            status = process.wait(until - time.monotonic())
            problem = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = _TIME_WAS_UP
        _kill(process.pid)
        process.wait()
        self._running.remove(process.pid)
        return Ended(problem, log.read_text(errors="replace"))


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _outcome(name: str, case: ElementTree.Element) -> Tested:
    if faults := [each.text or "" for each in case if each.tag in ("failure", "error")]:
        return Tested(name, "failed", "\n".join(faults))
    return Tested(name, "passed" if case.find("skipped") is None else "skipped")
