"""Saving, finding and pruning a run's checkpoints.

The newest `keep_checkpoints` stay whole. Of an older one, only the averages stay if it is a snapshot, else nothing.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dit.weights import posthoc
from dit.weights.native import METADATA_KEY, Description, checkpoint_folder, checkpoints
from infra.background import prefetch
from infra.engine.zero import State
from infra.errors import Fault, UserError
from infra.launch.jobs import folder_tag
from infra.launch.rank import Rank
from infra.storage.files import Location, atomic, remove_tree, write_bytes
from infra.storage.lease import Lease
from pipeline.folders.manifests import MANIFEST, FileRecord, Manifest, Stored, verify, verify_rewritten
from pipeline.folders.output import Output
from pipeline.settings.training import TrainSettings
from pipeline.training import ledger
from pipeline.training.ledger import UNFINISHED

_EMA_FILE = "ema.safetensors"
_SNAPSHOT_FILES = {_EMA_FILE, *(f"{part}.safetensors" for part in posthoc.WIDTHS)}
_RESUME_FILES = {"raw.safetensors", "exp_avg.safetensors", "exp_avg_sq.safetensors"}
_WEIGHT_KINDS: dict[str, Literal["ema", "raw"]] = {"ema": "ema", "raw": "raw"}


class CheckpointManifest(Manifest, frozen=True):
    step: int
    updates: int
    """Adam's count: the steps that were not skipped."""
    snapshot: bool
    extra: dict[str, list[float]] = {}  # noqa: RUF012
    """Older checkpoints keep the objective's buffers here, and not among the weights."""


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
    recorded: Stored,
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
        write_bytes(folder / UNFINISHED, b"")
        with ThreadPoolExecutor(len(state.parts)) as pool:
            files = list(pool.map(write, state.parts))
        lease.check()
        CheckpointManifest(
            kind="checkpoint",
            settings=recorded.settings,
            code=recorded.code,
            files=files,
            step=step,
            updates=state.updates,
            snapshot=snapshot,
        ).write(folder)
    except Fault as fault:
        if not lease.is_held():
            raise
        _remove(folder)
        raise Fault(
            f"{fault} Earlier checkpoints are intact, and the run will go on from step {newest_step(run):,}."
        ) from fault
    ledger.note(run, [step])
    (folder / UNFINISHED).unlink()


def _write(folder: Location, name: str, tensors: dict[str, Tensor], metadata: dict | None, lease: Lease) -> FileRecord:
    with atomic(folder / name) as partial:
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        record = FileRecord.of(name, partial)
        lease.check()
    return record


def check_belong(output: Output) -> None:
    """Refuse a checkpoint that was brought in from another run or step, before it is resumed, scored or pruned."""
    comparison = replace(output, may_change=(*output.may_change, "train.routing_until"))

    def check_one(step: int) -> None:
        with suppress(FileNotFoundError):  # a live trainer has just pruned it
            manifest = read_manifest(folder := checkpoint_folder(output.folder, step))
            differing = comparison.differences(manifest.settings)
            if differing := differing + [f"it is of step {manifest.step:,}"] * (manifest.step != step):
                raise UserError(f"{folder} is not this run's: {'; '.join(differing)}. Move it away.")

    list(prefetch(check_one, checkpoints(output.folder), threads=8, depth=16))


def check_weights(run: Location, step: int) -> None:
    """Check only the EMA weights, and quickly. Only a resume needs the rest of the checkpoint."""
    folder = checkpoint_folder(run, step)
    files = [file for file in read_manifest(folder).files if file.name == _EMA_FILE]
    verify(folder, files, _remedy(folder), checksum=False)
    verify_rewritten(folder, files, _remedy(folder))


def check(run: Location, step: int) -> None:
    """A damaged checkpoint is an error, never a silent step back to an older one."""
    folder = checkpoint_folder(run, step)
    manifest = read_manifest(folder)
    if not {file.name for file in manifest.files} >= _RESUME_FILES:
        raise UserError(f"{folder}, the newest checkpoint, keeps only EMA weights. Restore a whole one to resume.")
    verify(folder, manifest.files, _remedy(folder), checksum=isinstance(folder, Path))  # a download checks its own


def _remedy(folder: Location) -> str:
    earlier = [step for step in _whole(folder.parent.parent) if checkpoint_folder(folder.parent.parent, step) != folder]
    return "Restore it" + (f", or delete {folder} to resume from step {max(earlier):,}." if earlier else ".")


def _whole(run: Location) -> list[int]:
    """The complete checkpoints that hold more than the EMA weights, oldest first."""
    bulky = {file.parent for file in run.glob("checkpoints/step-*/*.safetensors") if file.name in _RESUME_FILES}
    return [step for step, folder in checkpoints(run).items() if folder in bulky]


def load(run: Location, step: int, rank: Rank) -> State:
    """All ranks must call this. From S3, one rank of each node downloads it for the others."""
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
    parts = {Path(file.name).stem: load_file(folder / file.name) for file in manifest.files}
    parts["raw"] |= {f"objective.{name}": torch.tensor(x, dtype=torch.float64) for name, x in manifest.extra.items()}
    return State(parts, manifest.updates)


def prune(run: Location, keep: int) -> None:
    """Also clears what a killed save or prune left. A manifest changes before its files go, so it never lies."""
    complete = checkpoints(run)
    for folder in (complete[step] for step in _whole(run) if step not in list(complete)[-keep:]):
        manifest = read_manifest(folder)
        if not manifest.snapshot:
            write_bytes(folder / UNFINISHED, b"")
            (folder / MANIFEST).unlink()
            continue
        if (kept := [file for file in manifest.files if file.name in _SNAPSHOT_FILES]) != manifest.files:
            manifest.model_copy(update={"files": kept}).write(folder)
        for name in _RESUME_FILES:
            (folder / name).unlink(missing_ok=True)
    marks: list[Location] = [*run.glob(f"checkpoints/step-*/{UNFINISHED}")]
    for mark in marks:
        if (mark.parent / MANIFEST).is_file():
            mark.unlink()
        else:
            _remove(mark.parent)


def _remove(folder: Location) -> None:
    """Remove only our own files. Whatever a user has put there stays."""
    for name in (MANIFEST, *_RESUME_FILES, *_SNAPSHOT_FILES, UNFINISHED):
        (folder / name).unlink(missing_ok=True)
    if isinstance(folder, Path):
        with suppress(OSError):
            folder.rmdir()
