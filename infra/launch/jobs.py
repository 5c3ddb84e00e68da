"""A job is what a launcher runs: either one process group or a set of independent pieces, with the jobs after it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from infra.errors import Fault, UserError, explain, is_users_mistake
from infra.launch.launcher import Launcher, Machines
from infra.storage.files import Location, short_hash
from infra.telemetry.terminal import say

type Failures = list[tuple[Job, BaseException]]


class Plan(NamedTuple):
    settings: dict[str, Any]
    """The resolved settings, which a dry run prints."""
    carry_out: Callable[[Launcher], Any]
    """Does the work. Its result, if it has one, must be plain JSON."""


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """A job must be picklable, and its repr must hold the whole request, because its name is a hash of that."""

    stage: ClassVar[str]
    is_distributed: ClassVar[bool] = False
    owns_folder: ClassVar[bool] = True
    uses_gpu: ClassVar[bool] = True

    out: Location
    label: str = field(default="", repr=False)
    followers: tuple[Job, ...] = field(default=(), repr=False)
    needs: Location | None = field(default=None, repr=False)
    """A follower starts once the job before it has succeeded or, if it needs a file, as soon as that appears."""
    most_ranks: int | None = field(default=None, repr=False)
    """A distributed job that is too small for a whole node takes only this many ranks, on one."""

    @abstractmethod
    def plan(self, machines: Machines) -> Plan:
        """Check the request as far as is possible without doing the work or writing anything, and return a plan."""

    @abstractmethod
    def finished(self) -> str | None:
        """Return a message for the user if nothing is left to do, and otherwise None."""

    def stored_result(self) -> Any:
        """Return the result that a finished job has stored."""
        return None

    def downloads(self) -> list[tuple[Callable[[Any], object], Hashable]]:
        """Return (function, argument) pairs to call before submission, because nodes may have no internet."""
        return []

    def progress(self) -> int:
        """Return a number that grows whenever work is saved."""
        return 0

    @property
    def piece_count(self) -> int:
        return 1

    def ranks_among(self, available: int) -> int:
        return min(available, self.most_ranks or available)

    @property
    def title(self) -> str:
        return f"{self.stage} {self.label or self.out}"

    @property
    def name(self) -> str:
        """The name is STAGE-LABEL.FOLDER.REQUEST, with the last two as hashes, so equal requests have equal names."""
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.label or self.out.name).strip("-")[:40]
        return f"{self.stage}-{label}.{folder_tag(self.stage, self.out)}.{short_hash(repr(self))}"


def folder_tag(stage: str, folder: Location) -> str:
    return short_hash(f"{stage} {folder.resolve()}")


def every(jobs: Iterable[Job]) -> Iterator[Job]:
    """Walk the trees of jobs, each job before its followers."""
    for job in jobs:
        yield job
        yield from every(job.followers)


def download_inputs(jobs: Iterable[Job]) -> None:
    for download, what in dict.fromkeys(call for job in jobs for call in job.downloads()):
        download(what)


def unfinished(jobs: Iterable[Job], tell: Callable[[str], None] = say) -> Iterator[Job]:
    """Yield the same trees without their finished jobs. The followers of a finished job take its place."""
    for job in jobs:
        try:
            finished = job.finished()
        except Exception as error:
            if not is_users_mistake(error):
                raise
            finished = None  # its plan will refuse it, and the other jobs can go on
        if finished:
            tell(finished)
            yield from (replace(follower, needs=job.needs) for follower in unfinished(job.followers, tell))
        else:
            yield replace(job, followers=tuple(unfinished(job.followers, tell)))


def raise_failures(failures: Failures, jobs: Iterable[Job]) -> None:
    total = len(list(every(jobs)))
    if failures and total == 1:
        raise failures[0][1]
    if failures:
        kind = UserError if all(is_users_mistake(error) for _, error in failures) else Fault
        lines = "".join(f"\n  {job.title}: {explain(error)}" for job, error in failures)
        raise kind(f"{len(failures)} of {total} jobs failed. The same command does only what is missing.{lines}")
