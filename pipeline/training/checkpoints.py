"""Saving, finding and pruning a run's checkpoints.

The newest `keep_checkpoints` stay whole. Of an older one, only the EMA weights stay if it is a snapshot, else nothing.
"""

import shutil
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dit.weights.native import METADATA_KEY, Description, checkpoint_folder, checkpoints
from infra.engine.zero import PARTS, State
from infra.errors import Fault, UserError
from infra.lease import Lease
from infra.storage import atomic
from pipeline.manifests import MANIFEST, FileRecord, Manifest, verify
from pipeline.settings.stages import TrainSettings

_SNAPSHOT_FILE = "ema.safetensors"
_WEIGHT_KINDS: dict[str, Literal["ema", "raw"]] = {"ema": "ema", "raw": "raw"}


class CheckpointManifest(Manifest, frozen=True):
    step: int
    updates: int
    """Adam's count: the steps that were not skipped."""
    snapshot: bool


def read_manifest(folder: Path) -> CheckpointManifest:
    return CheckpointManifest.from_file(folder / MANIFEST, "checkpoint")


def newest_step(run: Path) -> int:
    return max(checkpoints(run), default=0)


def whole_at_once(settings: TrainSettings, step: int, run: Path) -> int:
    """How many more whole checkpoints the disk must hold. Pruning follows saving, so it is one more than is kept."""
    if step >= settings.steps:
        return 0
    every = min(settings.checkpoint_every, settings.snapshot_every or settings.steps)
    to_come = 1 + (settings.steps - 1) // every - step // every
    present = sum((folder / "raw.safetensors").exists() for folder in checkpoints(run).values())
    return max(1, min(to_come, settings.keep_checkpoints + 1 - present))


def save(
    run: Path,
    step: int,
    state: State,
    description: Description,
    settings: dict[str, Any],
    lease: Lease,
    *,
    snapshot: bool,
) -> None:
    folder = checkpoint_folder(run, step)
    lease.check()
    try:
        files = []
        for part, tensors in state.parts.items():
            metadata = None
            if part in _WEIGHT_KINDS:
                described = description.model_copy(update={"step": step, "kind": _WEIGHT_KINDS[part]})
                metadata = {METADATA_KEY: described.model_dump_json()}
            files.append(_write(folder, f"{part}.safetensors", dict(tensors), metadata, lease))
        lease.check()
        CheckpointManifest(
            kind="checkpoint", settings=settings, files=files, step=step, updates=state.updates, snapshot=snapshot
        ).write(folder)
    except Fault as fault:
        if not lease.is_held():
            raise
        shutil.rmtree(folder, ignore_errors=True)
        raise Fault(
            f"{fault} Earlier checkpoints are intact, and the run will go on from step {newest_step(run):,}."
        ) from fault


def _write(folder: Path, name: str, tensors: dict[str, Tensor], metadata: dict | None, lease: Lease) -> FileRecord:
    with atomic(folder / name) as partial:
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        lease.check()
    return FileRecord.of(folder, name)


def check(run: Path, step: int) -> None:
    """A damaged checkpoint is an error, never a silent step back to an older one."""
    folder = checkpoint_folder(run, step)
    manifest = read_manifest(folder)
    if len(manifest.files) < len(PARTS):
        raise UserError(f"{folder}, the newest checkpoint, keeps only EMA weights. Restore a whole one to resume.")
    verify(folder, manifest.files, f"Restore it, or delete {folder} to resume from the one before.", checksum=True)


def load(run: Path, step: int) -> State:
    folder = checkpoint_folder(run, step)
    return State({part: load_file(folder / f"{part}.safetensors") for part in PARTS}, read_manifest(folder).updates)


def prune(run: Path, keep: int) -> None:
    """Also clears what a killed save or prune left. A manifest changes before its files go, so it never lies."""
    for folder in list(checkpoints(run).values())[:-keep]:
        manifest = read_manifest(folder)
        if not manifest.snapshot:
            (folder / MANIFEST).unlink()
            continue
        if len(manifest.files) > 1:
            kept = [file for file in manifest.files if file.name == _SNAPSHOT_FILE]
            manifest.model_copy(update={"files": kept}).write(folder)
        for name in {f"{part}.safetensors" for part in PARTS} - {_SNAPSHOT_FILE}:
            (folder / name).unlink(missing_ok=True)
    for folder in run.glob("checkpoints/step-" + "[0-9]" * 8):
        if not (folder / MANIFEST).exists():
            shutil.rmtree(folder)
