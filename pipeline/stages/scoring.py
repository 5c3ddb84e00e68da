"""What the stages that give a score share. Their result is the score, with everything that it depends on."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from infra.errors import Fault, UserError
from infra.launch.jobs import Job
from infra.storage.files import Location, read_json, write_json
from infra.telemetry.terminal import say
from pipeline.manifests import FORMAT_VERSION, MANIFEST, Kind
from pipeline.results.report import refresh_report
from pipeline.results.scores import SCORES, scores_in
from pipeline.shards.format import ShardManifest


@dataclass(frozen=True, kw_only=True)
class Scoring(Job):
    """`out` is what is scored."""

    owns_folder = False
    scored_kind: ClassVar[Kind]

    trusts_stored: bool = field(default=False, repr=False)
    """Take a stored score of the same request for done, without looking whether its other inputs have changed."""
    report: Location | None = field(default=None, repr=False)
    """A folder whose report to bring up to date, for when no command may be waiting to."""

    @property
    @abstractmethod
    def request(self) -> dict[str, Any]: ...

    def finished(self) -> str | None:
        if self.trusts_stored and (self.out / MANIFEST).is_file():
            wanted = (ShardManifest.read(self.out, self.scored_kind).identity, self.request)
            if any((score["samples"]["fingerprint"], score.get("request")) == wanted for score in scores_in(self.out)):
                return f"{self.out} is already scored."
        return None

    def stored_or(self, compute: Callable[[], dict[str, Any]], name: str, *, is_ours: bool) -> dict[str, Any]:
        """A score is kept inside our own folders, and beside anyone else's."""
        location = self.out.resolve()
        file = (location / SCORES if is_ours else location.with_name(f"{location.name}.scores")) / f"{name}.json"
        if not (record := read_json(file, None)):
            record = compute() | {"format_version": FORMAT_VERSION, "request": self.request}
            try:
                write_json(file, record)
            except (Fault, UserError) as error:  # the folder may be someone else's, and read-only
                if self.trusts_stored:  # but nobody is there to read this one
                    raise
                say(f"The score is not stored. {error}")
        if self.report:
            refresh_report(self.report)
        return record
