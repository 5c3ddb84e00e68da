"""Tries the fast path before the work, and steps down from it where it fails.

Each try has processes of its own. A rank that fails may have left its GPU unusable and its peers inside a collective,
so the ranks do not agree among themselves: the launcher ends them all, and starts them all again one step lower.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from dit.execution import Execution
from infra.compiled import allow_many_shapes
from infra.errors import FastPathFailed, Fault, RankLost
from infra.launch import stop
from infra.launch.jobs import Machines
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.lease import Lease
from infra.telemetry.terminal import say
from pipeline.folders.output import stored_settings
from pipeline.self_check.blame import blaming_the_compiler
from pipeline.self_check.verdict import Verdict, verdict_file
from pipeline.settings.execution import ExecutionSettings
from pipeline.shards.pieces import Guard, Pieces

_LEAST_GAIN = 1.01


class Trial(ABC):
    """A small piece of a stage's work, in the shapes of the real one."""

    @property
    @abstractmethod
    def work(self) -> object:
        """Its repr names all that decides what is compiled."""

    @abstractmethod
    def start(self, launcher: Launcher, on_rank: Callable[[Rank], list[float]]) -> list[list[float]]: ...

    @abstractmethod
    def seconds(self, paths: Sequence[Execution], rank: Rank) -> list[float]:
        """Time each path. Each runs under `trying`, and raises FastPathFailed if it differs from plain PyTorch."""


@dataclass(frozen=True)
class SelfCheck:
    settings: ExecutionSettings
    wanted: Execution
    machines: Machines
    trial: Trial

    def run[Result](self, launcher: Launcher, work: Callable[[Launcher, Verdict], Result]) -> Result:
        """`work` must go on from what it has saved, and have its ranks run under `blaming_the_compiler`."""
        verdict = self._stored() or self._settle(launcher, Verdict(execution=self.wanted))
        while True:
            try:
                return work(launcher, verdict)
            except FastPathFailed as failure:
                lower = self._step_down(verdict, failure)
            launcher = launcher.isolated()
            verdict = self._settle(launcher, lower)

    def make(
        self,
        launcher: Launcher,
        pieces: Pieces,
        work: Callable[[Execution, list[int], Guard, Rank], None],
        finish: Callable[[Pieces, Lease], None],
    ) -> None:
        """Call `Pieces.make`, with a path that has passed."""

        def make(launcher: Launcher, path: Execution, recorded: dict[str, Any]) -> None:
            own = replace(pieces, output=pieces.output.with_settings(recorded))
            own.make(launcher, partial(blaming_the_compiler, work, path), partial(finish, own))

        if pieces.missing():
            self.run(launcher, lambda launcher, verdict: make(launcher, verdict.execution, verdict.recorded))
        else:  # the folder goes on saying how its shards were made
            stored = stored_settings(pieces.folder, pieces.output.kind) or {}
            names = Verdict(execution=self.wanted).recorded.keys() & stored.keys()
            make(launcher, self.wanted, {name: stored[name] for name in names})

    @property
    def _is_on(self) -> bool:
        return self.settings.self_check and self.machines.hardware.kind == "cuda" and not self.wanted.is_plain

    @cached_property
    def _file(self) -> Path:
        gpus = self.machines.ranks, self.machines.hardware.name
        return verdict_file((self.trial.work, self.wanted, self.settings.kernels, gpus))

    def _stored(self) -> Verdict | None:
        verdict = Verdict.read(self._file) if self._is_on else None
        if verdict:
            say(
                " ".join(
                    [*verdict.stepped_down, f"Computing with {verdict.execution}, as checked before: {self._file}"]
                )
            )
        return verdict

    def _settle(self, launcher: Launcher, verdict: Verdict) -> Verdict:
        """Find the fastest path that passes, from this one down."""
        if not self._is_on:
            return verdict
        with suppress(OSError):
            self._file.unlink()  # its path may have just failed
        start = time.monotonic()
        while True:
            say(f"Checking {verdict.execution} against plain PyTorch.")
            try:
                verdict = verdict.model_copy(update={"execution": self._try(launcher.isolated(), verdict.execution)})
                break
            except FastPathFailed as failure:
                verdict = self._step_down(verdict, failure)
        say(f"Passed, after {time.monotonic() - start:.0f} s. Computing with {verdict.execution}.")
        if verdict.is_lasting:
            verdict.write(self._file)
        return verdict

    def _try(self, launcher: Launcher, path: Execution) -> Execution:
        """Kernels that nobody asked for must also be faster."""
        paths = [path, path.step_down()] if path.kernels and self.settings.kernels is None else [path]
        seconds = [sum(of_ranks) for of_ranks in zip(*self._launch(launcher, paths), strict=True)]
        if len(paths) == 1:
            return path
        gain = seconds[1] / seconds[0]
        say(f"With the kernels it runs at {gain:.2f} times the rate without them.")
        return path if gain > _LEAST_GAIN else path.step_down()

    def _launch(self, launcher: Launcher, paths: list[Execution]) -> list[list[float]]:
        """A bad kernel can end its process. So can a node that is lost, but hardly twice in a row."""
        start = partial(self.trial.start, launcher, partial(_on_rank, self.trial, paths))
        with suppress(RankLost):
            stop.check()
            return start()
        try:
            stop.check()
            return start()
        except RankLost as lost:
            raise FastPathFailed(f"a rank died twice. {lost}") from lost

    def _step_down(self, verdict: Verdict, failure: FastPathFailed) -> Verdict:
        stop.check()
        first_line = str(failure).strip().splitlines()[0][:300].rstrip(".")
        if verdict.execution.is_plain:
            with suppress(OSError):
                self._file.unlink()  # the fast path was not the cause, so it gets another chance
            raise Fault(
                f"Even without kernels, graphs and compiling, {first_line}. "
                "Have the GPU checked. If it is sound, --no-self-check skips this comparison."
            ) from failure
        reason, lower = f"With {verdict.execution}, {first_line}.", verdict.execution.step_down()
        say(f"Warning: {reason} All ranks step down to {lower}.")
        return Verdict(
            execution=lower,
            stepped_down=(*verdict.stepped_down, reason),
            tracebacks=(*verdict.tracebacks, *getattr(failure, "__notes__", ())),
        )


def _on_rank(trial: Trial, paths: Sequence[Execution], rank: Rank) -> list[float]:
    allow_many_shapes()
    return trial.seconds(paths, rank)
