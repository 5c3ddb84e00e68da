"""A stage's output folder: one writer at a time, and never results of two different settings or inputs."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

from dit.weights.native import checkpoints
from infra.errors import Fault, UserError
from infra.storage import lease
from infra.storage.files import PARTIAL, Location, free_bytes, read_json, remove_partials
from infra.telemetry.terminal import say
from pipeline.folders.manifests import MANIFEST, Kind, Stored
from pipeline.identity import format_1
from pipeline.identity.code import Code, changes_since, current_code
from pipeline.identity.differences import differences, flatten
from pipeline.settings.base import merge

SETTINGS = "settings.json"
RECEIPTS = "pieces"
LEDGER = "saved.json"
SWEEP = "sweep.json"
RUN = "run"
"""What `dit run` and sweeps call a run's folder. Its samples are beside it."""
SAMPLES = "samples"
"""The jobs that score a run write to this folder in it. They hold leases of their own."""
HOW_COMPUTED = ("batch", "compile", "kernels", "self_check", "stepped_down")
"""These change the shards of latents or samples only by rounding."""
_RUN_MAY_CHANGE = (
    "data.location",
    "ranks",
    "train.steps",
    "train.init_from",  # `initial_weights` has their hash
    "train.micro_batch",
    "train.zero",
    "train.activation_checkpointing",
    "cost",
    "train.precision",
    "train.compile",
    "train.kernels",
    "train.cuda_graphs",
    "train.self_check",
    "stepped_down",
    "train.log_every",
    "train.wandb",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.snapshot_every",
    "train.score_every",
    "train.validate_every",
    "train.validation_batches",
)
_RESULTS = (MANIFEST, LEDGER, "*.tar", "*.npz", "preview.*", "scores/*.json", "checkpoints/*/*.safetensors", "vae/*")


def run_name(folder: Location) -> str:
    return folder.parent.name if folder.name == RUN else folder.name


def is_our_folder(folder: Location, *kinds: Kind) -> bool:
    """Other programs call their files settings.json too."""
    try:
        stored = read_json(folder / SETTINGS, {})
        return "format_version" in stored and stored["kind"] in (kinds or get_args(Kind))
    except (ValueError, LookupError, TypeError, NotADirectoryError):
        return False


def stored_settings(folder: Location, *kinds: Kind) -> dict[str, Any] | None:
    """What the folder's results were made with. None if it has no results, as after a first attempt that failed."""
    if not (folder / SETTINGS).is_file():
        return None
    settings = Stored.from_file(folder / SETTINGS, *kinds).settings
    return settings if any(next(folder.glob(pattern), None) for pattern in _RESULTS) else None


@dataclass(frozen=True)
class Output:
    folder: Location
    kind: Kind
    settings: dict[str, Any]
    may_change: Collection[str] = ()
    """Dotted names of the settings that do not alter the result."""
    step: int = 0
    """The step that a run resumes from."""

    def with_settings(self, changes: dict[str, Any]) -> Self:
        return replace(self, settings=merge(self.settings, changes))

    def check(self) -> None:
        """Refuse a folder that holds anything else. Writes nothing."""
        if self.folder.exists() and not (self.folder / SETTINGS).is_file():
            if not self.folder.is_dir():
                raise UserError(f"{self.folder} is a file. Give a folder to write to.")
            names = [entry.name for entry in self.folder.iterdir()]
            if any(map(_is_content, names)) and SETTINGS not in names:  # another task may have just written it
                raise UserError(f"{self.folder} already holds other files. Choose a new or empty folder.")
        if differing := self.differences(stored_settings(self.folder, self.kind) or {}):
            raise UserError(
                f"{self.folder} was made with other settings or inputs: {'; '.join(differing)}. "
                "Use the same ones, or another folder."
            )

    def check_space(self, needed: float, purpose: str) -> None:
        if (free := free_bytes(self.folder)) < needed:
            raise UserError(
                f"{self.folder} has {free / 1e6:,.0f} MB free, but {purpose} needs {needed / 1e6:,.0f} MB. "
                "Free some space, or choose another folder."
            )

    @contextmanager
    def claim(self) -> Iterator[lease.Lease]:
        self.check()
        with lease.hold(self.folder) as held:
            self.check()  # another job may have finished here while this one waited
            remove_partials(self.folder, spare=lambda name: name.startswith(f"{SAMPLES}/"))
            if changes := self.code_changes():
                say(f"Warning: {self.folder} already holds work.{changes} The folder records both versions.")
            self.record()
            yield held

    def join(self) -> "Share":
        """The tasks of a job array join a folder. They write different pieces, so only the manifest needs a lease."""
        self.check()
        if not self.is_recorded():
            self.record()
        return Share(self)

    def is_recorded(self) -> bool:
        file = self.folder / SETTINGS
        return file.is_file() and not self.differences(Stored.from_file(file, self.kind).settings)

    def record(self) -> None:
        self.stored().to_file(self.folder / SETTINGS)

    def stored(self) -> Stored:
        """Return what its settings and its manifest are to say."""
        history = self._code_so_far()
        if not history or changes_since(history):
            history += (current_code().model_copy(update={"from_step": self.step}),)
        return Stored(kind=self.kind, settings=self.settings, code=history)

    def code_changes(self) -> str:
        return changes_since(self._code_so_far())

    def differences(self, stored: dict[str, Any]) -> list[str]:
        before = format_1.comparable(flatten(stored)) if stored else {}
        return differences(before, flatten(self.settings), self.may_change)

    def _code_so_far(self) -> tuple[Code, ...]:
        has_results = stored_settings(self.folder, self.kind) is not None
        return Stored.from_file(self.folder / SETTINGS, self.kind).code if has_results else ()


def run_output(run: Location, settings: dict[str, Any], idle: Collection[str] = ()) -> Output:
    """The end of routing may move, as long as neither it nor the old one lies in the run's past."""
    step, stored = max(checkpoints(run), default=0), stored_settings(run, "run") or settings
    is_ahead = all((each["train"].get("routing_until") or step) >= step for each in (stored, settings))
    may_change = (*_RUN_MAY_CHANGE, *idle, *["train.routing_until"] * is_ahead)
    return Output(run, "run", settings | (format_1.MARK if format_1.began_in_it(stored) else {}), may_change, step)


def check_outside(out: Location, source: Location) -> None:
    """What is written there, from previews to logs, would be taken for more of the source."""
    inside = f"{out.resolve()}/".startswith(f"{source.resolve()}/")
    if inside and not any(map(is_our_folder, (out, out / RUN))) and not (out / SWEEP).is_file():
        raise UserError(f"{out} is inside {source}, which is read as data. Choose an output folder outside it.")


@dataclass(frozen=True)
class Share:
    output: Output

    def check(self) -> None:
        if not self.output.is_recorded():
            raise Fault(f"A job with other settings has taken over {self.output.folder}, so this one stops.")


def _is_content(name: str) -> bool:
    return not name.startswith((lease.PREFIX, PARTIAL)) and name not in (".DS_Store", "lost+found")
