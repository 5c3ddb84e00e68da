"""A stage's output folder: one writer at a time, and never results of two different settings."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from dit.models.config import BLOCK_SWITCHES
from dit.weights.native import checkpoints
from infra.errors import Fault, UserError
from infra.storage import lease
from infra.storage.files import PARTIAL, Location, free_bytes, remove_partials
from pipeline.manifests import MANIFEST, Kind, Stored
from pipeline.settings.base import merge

SETTINGS = "settings.json"
RECEIPTS = "pieces"
RUN = "run"
"""What `dit run` and sweeps call a run's folder. Its samples are beside it."""
SAMPLES = "samples"
"""In a run, where the jobs that score it write. They hold leases of their own."""
HOW_COMPUTED = ("batch", "compile", "kernels", "self_check", "stepped_down")
"""These change the shards of latents or samples only by rounding."""
_RUN_MAY_CHANGE = (
    "data.location",
    "ranks",
    "train.steps",
    "train.init_from",  # `initial_weights` has their hash
    "train.micro_batch",
    "train.zero",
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
_BEFORE_THEY_WERE_SETTINGS = {
    "model.objective": "ddpm",
    **{f"model.{switch}": False for switch in BLOCK_SWITCHES},
    "train.times": "uniform",
    "train.direction_loss": False,
    "train.routing_share": 0.0,
    "initial_weights": None,
    "guidance_interval": [0.0, 1.0],
}
"""What folders that do not name these were made with."""
_RESULTS = (MANIFEST, f"{RECEIPTS}/[0-9]*.json", f"checkpoints/*/{MANIFEST}")


def run_name(folder: Location) -> str:
    return folder.parent.name if folder.name == RUN else folder.name


def stored_settings(folder: Location, *kinds: Kind) -> dict[str, Any] | None:
    """The settings that the folder's results were made with. An attempt that left no result binds nobody."""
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
        if differing := self._differences(stored_settings(self.folder, self.kind) or {}):
            raise UserError(
                f"{self.folder} was made with other settings: {'; '.join(differing)}. "
                "Use the same settings, or another folder."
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
            self.record()
            yield held

    def join(self) -> "Share":
        """For the tasks of a job array, which write different pieces and so need no lease until the manifest."""
        self.check()
        if not self.is_recorded():
            self.record()
        return Share(self)

    def is_recorded(self) -> bool:
        file = self.folder / SETTINGS
        return file.is_file() and not self._differences(Stored.from_file(file, self.kind).settings)

    def record(self) -> None:
        Stored(kind=self.kind, settings=self.settings).to_file(self.folder / SETTINGS)

    def _differences(self, stored: dict[str, Any]) -> list[str]:
        before = _BEFORE_THEY_WERE_SETTINGS | flatten(stored) if stored else {}
        return differences(before, flatten(self.settings), self.may_change)


def differences(there: dict[str, Any], here: dict[str, Any], may_differ: Collection[str]) -> list[str]:
    return [
        f"{name} is {json.dumps(there[name])} there and {json.dumps(value)} here"
        for name, value in here.items()
        if name in there and there[name] != value and name not in may_differ
    ]


def run_output(run: Location, settings: dict[str, Any]) -> Output:
    """The end of routing may move, as long as neither it nor the old one lies in the run's past."""
    step, stored = max(checkpoints(run), default=0), stored_settings(run, "run") or settings
    is_ahead = all((each["train"].get("routing_until") or step) >= step for each in (stored, settings))
    return Output(run, "run", settings, _RUN_MAY_CHANGE + ("train.routing_until",) * is_ahead)


@dataclass(frozen=True)
class Share:
    output: Output

    def check(self) -> None:
        if not self.output.is_recorded():
            raise Fault(f"A job with other settings has taken over {self.output.folder}, so this one stops.")


def _is_content(name: str) -> bool:
    return not name.startswith((lease.PREFIX, PARTIAL)) and name not in (".DS_Store", "lost+found")


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
