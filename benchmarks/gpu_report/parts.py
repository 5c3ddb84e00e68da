"""The report's parts. Each runs in processes of its own, so that a crash or a hang costs only that part."""

import os
import pickle
import signal
import subprocess
import sys
import time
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
    """passed, skipped or failed."""
    details: str = ""


@dataclass
class Runner:
    scratch: Path
    deadline: float
    _running: set[int] = field(default_factory=set)

    def time_row(self, name: str, case: Case) -> Timed:
        (order := self.scratch / f"{name}.order").write_bytes(pickle.dumps((name, case)))
        ended, result = self._run(name, "benchmarks.gpu_report.row", str(order)), order.with_suffix(".row")
        return Timed(name, pickle.loads(result.read_bytes()) if result.exists() else None, ended)

    def test(self, keyword: str, workers: int) -> list[Tested]:
        pytest = ("pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", "-k", keyword, *["--rehearse"] * (not ON_GPU))
        with turns.preparing(self._lock):
            listed = self._run("tests", *pytest, "--collect-only")
            if listed.problem:
                return [Tested("collecting the tests", "failed", f"It {listed.problem}.\n{listed.log}")]
            names = [line for line in listed.log.splitlines() if line.startswith("tests/") and "::" in line]
            shares = [names[worker::workers] for worker in range(min(workers, len(names)))]
            with ThreadPoolExecutor(workers) as pool:
                done = pool.map(lambda numbered: self._test_share(pytest, *numbered), enumerate(shares))
                return sorted(test for share in done for test in share)

    def stop(self) -> None:
        self.deadline = 0
        for group in list(self._running):
            _kill(group)

    def _test_share(self, pytest: tuple[str, ...], number: int, names: list[str]) -> list[Tested]:
        """It stops at a failure, which may have left the process's GPU unusable, and a new one takes the rest."""
        tested: list[Tested] = []
        while left := names[len(tested) :]:
            label = f"tests-{number}-{len(tested)}"
            report, flags = (
                self.scratch / f"{label}.xml",
                ("-vv", "-x", "--tb=short", f"--basetemp={self.scratch / label}"),
            )
            ended = self._run(label, *pytest, *flags, f"--junitxml={report}", *left)
            cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
            found = [_outcome(name, case) for name, case in zip(left, cases, strict=False)]
            if not found:  # a process that was killed writes no report, so only its log tells how far it came
                for name in left:
                    words = [word for word in ("PASSED", "SKIPPED") if f"{name} {word}" in ended.log]
                    found.append(Tested(name, words[0].lower() if words else "failed"))
                    if not words:
                        found[-1] = found[-1]._replace(details=f"Its process {ended.problem}.\n{ended.log}")
                        break
            tested += found
        return tested

    @property
    def _lock(self) -> str:
        return str(self.scratch / "turns")

    def _run(self, label: str, *module: str) -> Ended:
        if time.monotonic() > self.deadline:
            return Ended("was not started, as the time was up", "")
        (site := self.scratch / "site.yaml").touch()
        own: dict[str, object] = {"DIT_SITE": site, "XDG_CACHE_HOME": self.scratch / "cache", "TMPDIR": self.scratch}
        own |= {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", turns.LOCK_VARIABLE: self._lock}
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
            status = process.wait(self.deadline - time.monotonic())
            problem = f"ended with status {status}" if status else None
        except subprocess.TimeoutExpired:
            problem = "was stopped, as the time was up"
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
