"""The base class of the scoring stages. Each stores its score together with everything that the score depends on."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from infra.errors import Fault, UserError
from infra.launch.jobs import Job
from infra.launch.launcher import Launcher
from infra.storage.files import Location, write_json
from infra.telemetry.terminal import say
from pipeline.folders.manifests import FORMAT_VERSION
from pipeline.folders.output import is_our_folder
from pipeline.identity.code import Code, changes_since, current_code
from pipeline.identity.content import begin_command, fingerprint
from pipeline.identity.differences import differences
from pipeline.results.report import refresh_report
from pipeline.results.scores import SCORES, read_score

SUPERSEDED = "superseded"


class Question(NamedTuple):
    name: str
    """The name of the score's file. It includes a hash of the protocol and the main inputs."""
    inputs: dict[str, str | None]
    """The content hash of each input. The first is the one that is scored."""
    compute: Callable[[Launcher], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Scoring(Job):
    """A job that computes a score. Its `out` is the samples or weights to score."""

    owns_folder = False

    is_awaited: bool = field(default=True, repr=False)
    """Whether a command is waiting to print the score. If none is, a score that cannot be stored fails the job."""
    report: Location | None = field(default=None, repr=False)
    """A folder whose report this job refreshes, because the command that submitted it may have exited."""

    @property
    @abstractmethod
    def request(self) -> dict[str, Any]: ...

    @abstractmethod
    def question(self) -> Question:
        """Identify the score to compute. This may download a network and read every input, so `plan` avoids it."""

    def finished(self) -> str | None:
        if not (record := self.stored_result()):
            return None
        return f"{self.out} is already scored." + changes_since([Code(**code) for code in record.get("code", ())])

    def stored_result(self) -> dict[str, Any] | None:
        return self._stored(self.question()) if self._files() else None

    def answer(self, launcher: Launcher) -> dict[str, Any]:
        begin_command()  # the job may start days after the command inspected the inputs
        question = self.question()
        if not (record := self._stored(question)):
            record = question.compute(launcher) | {
                "format_version": FORMAT_VERSION,
                "request": self.request,
                "inputs": question.inputs,
                "code": [current_code().model_dump()],
                "time": datetime.now(UTC).isoformat(),
            }
            try:
                self._store(question, record)
            except (Fault, UserError, PermissionError) as error:  # the folder may be another user's, and read-only
                if not self.is_awaited:
                    raise
                say(f"The score is not stored. {error}")
        if self.report:
            refresh_report(self.report)
        return record

    @property
    def _folder(self) -> Location:
        """Scores are stored inside a folder that dit-suite wrote, and next to any other file or folder."""
        location = self.out.resolve()
        return location / SCORES if is_our_folder(location) else location.with_name(f"{location.name}.scores")

    def _files(self) -> list[Location]:
        return list(self._folder.glob("[!.]*.json"))

    def _stored(self, question: Question) -> dict[str, Any] | None:
        record = read_score(self._folder / f"{question.name}.json")
        return record if record and not differences(record.get("inputs", {}), question.inputs) else None

    def _store(self, question: Question, record: dict[str, Any]) -> None:
        """Store the score. An earlier score for the same request had other inputs, so it moves to `superseded/`."""
        own = self._folder / f"{question.name}.json"
        for file in self._files():
            if (old := read_score(file)) and (file == own or _is_same_request(old, record)):
                write_json(self._folder / SUPERSEDED / f"{fingerprint(old)}-{file.name}", old)
                file.unlink(missing_ok=True)
        write_json(own, record)


def _is_same_request(old: dict[str, Any], new: dict[str, Any]) -> bool:
    def subject(record: dict[str, Any]) -> str:
        return record["samples"]["fingerprint"] if "samples" in record else record["weights"]["sha256"]

    def reference(record: dict[str, Any]) -> tuple:
        return record["features"]["name"], record["reference"]["location"], record["reference"]["count"]

    if subject(old) != subject(new):
        return False
    if "request" in old:
        return old["request"] == new["request"]
    return "reference" in old and "reference" in new and reference(old) == reference(new)
