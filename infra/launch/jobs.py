"""What a launcher is asked to run. It knows the two shapes of work, and nothing about what they compute."""

from __future__ import annotations

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from infra.errors import Fault, UserError, explain, is_users_mistake
from infra.storage.files import Location
from infra.telemetry.terminal import say

if TYPE_CHECKING:
    from infra.devices import Hardware
    from infra.launch.launcher import Launcher


class Machines(NamedTuple):
    ranks: int
    hardware: Hardware


class Plan(NamedTuple):
    settings: dict[str, Any]
    """Resolved, as a dry run shows them."""
    carry_out: Callable[[Launcher], Any]
    """Its result, if it has one, is plain JSON."""


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """It must pickle, and its repr must say all that it was asked to do."""

    stage: ClassVar[str]
    is_distributed: ClassVar[bool] = False
    owns_folder: ClassVar[bool] = True

    out: Location
    label: str = field(default="", repr=False)
    followers: tuple[Job, ...] = field(default=(), repr=False)
    needs: Location | None = field(default=None, repr=False)
    """A follower starts once the job before it has succeeded or, if it needs a file, as soon as that appears."""

    @abstractmethod
    def plan(self, machines: Machines) -> Plan:
        """Refuse all that can be refused without doing the work, and say what is to be done. Writes nothing."""

    @abstractmethod
    def finished(self) -> str | None:
        """A sentence that says so, if nothing is left to do."""

    def stored_result(self) -> Any:
        """What carrying it out would give, of a job that is finished."""
        return None

    def downloads(self) -> list[tuple[Callable[[Any], object], Hashable]]:
        """Calls that fetch what the work will need. They are made before submitting, as nodes may have no internet."""
        return []

    def progress(self) -> int:
        """A number that grows whenever work is saved."""
        return 0

    @property
    def piece_count(self) -> int:
        return 1

    @property
    def title(self) -> str:
        return f"{self.stage} {self.label or self.out}"

    @property
    def name(self) -> str:
        """STAGE-LABEL.FOLDER.REQUEST, the last two as hashes. The same request has the same name every time."""
        label = re.sub(r"[^A-Za-z0-9]+", "-", self.label or self.out.name).strip("-")[:40]
        return f"{self.stage}-{label}.{folder_tag(self.stage, self.out)}.{_tag(repr(self))}"


def folder_tag(stage: str, folder: Location) -> str:
    return _tag(f"{stage} {folder.resolve()}")


def _tag(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def every(jobs: Iterable[Job]) -> Iterator[Job]:
    for job in jobs:
        yield job
        yield from every(job.followers)


def fetch(jobs: Iterable[Job]) -> None:
    for download, what in dict.fromkeys(call for job in jobs for call in job.downloads()):
        download(what)


def unfinished(jobs: Iterable[Job], tell: Callable[[str], None] = say) -> Iterator[Job]:
    """The same trees without their finished jobs, whose followers move up."""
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


def raise_failures(failures: list[tuple[Job, BaseException]], total: int) -> None:
    if failures and total == 1:
        raise failures[0][1]
    if failures:
        kind = UserError if all(is_users_mistake(error) for _, error in failures) else Fault
        lines = "".join(f"\n  {job.title}: {explain(error)}" for job, error in failures)
        raise kind(f"{len(failures)} of {total} jobs failed. The same command does only what is missing.{lines}")


@dataclass
class RestartPolicy:
    """Restarts go on for as long as they get somewhere."""

    progress: int = -1
    fruitless: int = 0

    def allows_restart(self, job: Job, most_fruitless: int) -> bool:
        try:
            progress = job.progress()
        except (Fault, UserError, OSError):  # the storage may be what failed
            progress = max(0, self.progress)
        self.fruitless = 0 if progress > self.progress else self.fruitless + 1
        self.progress = progress
        return self.fruitless < most_fruitless
