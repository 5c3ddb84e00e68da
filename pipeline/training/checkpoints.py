"""Saving, finding and pruning a run's checkpoints.

The newest `keep_checkpoints` stay whole. Of an older one, only the EMA weights stay if it is a snapshot, else nothing.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dit.weights.native import METADATA_KEY, Description, checkpoint_folder, checkpoints
from infra.engine.zero import PARTS, State
from infra.errors import Fault, UserError
from infra.launch.jobs import folder_tag
from infra.launch.rank import Rank
from infra.storage.files import Location, atomic, remove_tree
from infra.storage.lease import Lease
from pipeline.manifests import MANIFEST, FileRecord, Manifest, verify
from pipeline.settings.training import TrainSettings

_SNAPSHOT_FILE = "ema.safetensors"
_WEIGHT_KINDS: dict[str, Literal["ema", "raw"]] = {"ema": "ema", "raw": "raw"}


class CheckpointManifest(Manifest, frozen=True):
    step: int
    updates: int
    """Adam's count: the steps that were not skipped."""
    snapshot: bool
    extra: dict[str, list[float]] = {}  # noqa: RUF012


def read_manifest(folder: Location) -> CheckpointManifest:
    return CheckpointManifest.from_file(folder / MANIFEST, "checkpoint")


def newest_step(run: Location) -> int:
    return max(checkpoints(run), default=0)


def whole_at_once(settings: TrainSettings, step: int, run: Location) -> int:
    """How many more whole checkpoints the disk must hold. Pruning follows saving, so it is one more than is kept."""
    if step >= settings.steps:
        return 0
    every = min(
        settings.checkpoint_every, settings.snapshot_every or settings.steps, settings.score_every or settings.steps
    )
    to_come = 1 + (settings.steps - 1) // every - step // every
    present = len(list(run.glob("checkpoints/step-*/raw.safetensors")))
    return max(1, min(to_come, settings.keep_checkpoints + 1 - present))


def save(
    run: Location,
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

    def write(part: str) -> FileRecord:
        metadata = None
        if part in _WEIGHT_KINDS:
            described = description.model_copy(update={"step": step, "kind": _WEIGHT_KINDS[part]})
            metadata = {METADATA_KEY: described.model_dump_json()}
        return _write(folder, f"{part}.safetensors", dict(state.parts[part]), metadata, lease)

    try:
        with ThreadPoolExecutor(len(state.parts)) as pool:
            files = list(pool.map(write, state.parts))
        lease.check()
        CheckpointManifest(
            kind="checkpoint",
            settings=settings,
            files=files,
            step=step,
            updates=state.updates,
            snapshot=snapshot,
            extra=dict(state.extra),
        ).write(folder)
    except Fault as fault:
        if not lease.is_held():
            raise
        remove_tree(folder)
        raise Fault(
            f"{fault} Earlier checkpoints are intact, and the run will go on from step {newest_step(run):,}."
        ) from fault


def _write(folder: Location, name: str, tensors: dict[str, Tensor], metadata: dict | None, lease: Lease) -> FileRecord:
    with atomic(folder / name) as partial:
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        record = FileRecord.of(name, partial)
        lease.check()
    return record


def check(run: Location, step: int) -> None:
    """A damaged checkpoint is an error, never a silent step back to an older one."""
    folder = checkpoint_folder(run, step)
    manifest = read_manifest(folder)
    if len(manifest.files) < len(PARTS):
        raise UserError(f"{folder}, the newest checkpoint, keeps only EMA weights. Restore a whole one to resume.")
    verify(folder, manifest.files, _remedy(folder), checksum=isinstance(folder, Path))  # a download checks its own


def _remedy(folder: Location) -> str:
    return f"Restore it, or delete {folder} to resume from the one before."


def load(run: Location, step: int, rank: Rank) -> State:
    """A collective. From S3, one rank of each node downloads it for the others."""
    folder = checkpoint_folder(run, step)
    manifest = read_manifest(folder)
    if isinstance(folder, Path):
        return _read(folder, manifest)
    copy = Path(tempfile.gettempdir(), f"dit-{folder_tag('resume', run)}-{rank.index - rank.local_index}")
    try:
        if rank.local_index == 0:
            remove_tree(copy)  # what a killed attempt left
            copy.mkdir(mode=0o700)
            for file in manifest.files:
                (folder / file.name).download(copy / file.name)
                if damage := file.damage(copy, checksum=True):
                    raise UserError(f"{folder / file.name} {damage}. {_remedy(folder)}")
        dist.barrier()
        state = _read(copy, manifest)
        dist.barrier()
        return state
    finally:
        remove_tree(copy)


def _read(folder: Path, manifest: CheckpointManifest) -> State:
    return State({part: load_file(folder / f"{part}.safetensors") for part in PARTS}, manifest.updates, manifest.extra)


def prune(run: Location, keep: int) -> None:
    """Also clears what a killed save or prune left. A manifest changes before its files go, so it never lies."""
    complete = checkpoints(run)
    bulky = {file.parent for file in run.glob("checkpoints/step-*/*.safetensors") if file.name != _SNAPSHOT_FILE}
    for folder in filter(bulky.__contains__, list(complete.values())[:-keep]):
        manifest = read_manifest(folder)
        if not manifest.snapshot:
            (folder / MANIFEST).unlink()
            remove_tree(folder)
            continue
        if len(manifest.files) > 1:
            kept = [file for file in manifest.files if file.name == _SNAPSHOT_FILE]
            manifest.model_copy(update={"files": kept}).write(folder)
        for name in {f"{part}.safetensors" for part in PARTS} - {_SNAPSHOT_FILE}:
            (folder / name).unlink(missing_ok=True)
    for folder in run.glob("checkpoints/step-" + "[0-9]" * 8):
        if folder not in complete.values():
            remove_tree(folder)
