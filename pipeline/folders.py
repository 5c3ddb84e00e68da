"""A stage's output folder: one writer at a time, and never results of two different settings."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infra import lease
from infra.errors import UserError
from infra.storage import PARTIAL, free_bytes, remove_partials
from pipeline.manifests import MANIFEST, Kind, Stored

SETTINGS = "settings.json"
RECEIPTS = "pieces"
_RESULTS = (MANIFEST, f"{RECEIPTS}/[0-9]*.json", f"checkpoints/*/{MANIFEST}")


def stored_settings(folder: Path, kind: Kind) -> dict[str, Any] | None:
    """The settings that the folder's results were made with. An attempt that left no result binds nobody."""
    if not (folder / SETTINGS).is_file():
        return None
    settings = Stored.from_file(folder / SETTINGS, kind).settings
    return settings if any(next(folder.glob(pattern), None) for pattern in _RESULTS) else None


@dataclass(frozen=True)
class Output:
    folder: Path
    kind: Kind
    settings: dict[str, Any]
    may_change: Collection[str] = ()
    """Dotted names of the settings that do not alter the result."""

    def check(self) -> None:
        """Refuse a folder that holds anything else. Writes nothing."""
        if self.folder.exists() and not (self.folder / SETTINGS).is_file():
            if not self.folder.is_dir():
                raise UserError(f"{self.folder} is a file. Give a folder to write to.")
            if any(_is_content(entry.name) for entry in self.folder.iterdir()):
                raise UserError(f"{self.folder} already holds other files. Choose a new or empty folder.")
        before = _flatten(stored_settings(self.folder, self.kind) or self.settings)
        now = _flatten(self.settings)
        differences = [
            f"{name} is {json.dumps(before[name])} there and {json.dumps(value)} here"
            for name, value in now.items()
            if name in before and before[name] != value and name not in self.may_change
        ]
        if differences:
            raise UserError(
                f"{self.folder} was made with other settings: {'; '.join(differences)}. "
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
            remove_partials(self.folder)
            Stored(kind=self.kind, settings=self.settings).to_file(self.folder / SETTINGS)
            yield held


def _is_content(name: str) -> bool:
    return not name.startswith((lease.PREFIX, PARTIAL)) and name not in (".DS_Store", "lost+found")


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        flat |= _flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat
