"""`saved.json` lists all weights that a run has saved, to tell a deleted checkpoint from one that never existed."""

from collections.abc import Iterable

from dit.weights.native import WEIGHT_FILES, checkpoint_folder, checkpoints
from infra.errors import UserError
from infra.storage.files import Location, read_json, write_bytes, write_json
from infra.telemetry.metrics import METRICS, last_metrics
from infra.telemetry.terminal import say
from pipeline.folders.manifests import FORMAT_VERSION, MANIFEST, Manifest, Stored
from pipeline.folders.output import LEDGER, SETTINGS
from pipeline.identity import format_1

UNFINISHED = "unfinished"
"""This file marks a checkpoint that is being written or removed. Only folders with this marker are ever cleaned up."""


def saved(run: Location) -> dict[int, dict[str, str]]:
    """Return the SHA-256 of the `ema` and `raw` weights for each saved step."""
    try:
        return {int(step): hashes for step, hashes in read_json(run / LEDGER, {"steps": {}})["steps"].items()}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{run / LEDGER} is damaged. Restore it from a copy, or delete it.") from None


def note(run: Location, steps: Iterable[int]) -> None:
    """Record the complete checkpoints of these steps. Only the process that holds the run's lease may call this."""
    if new := {step: _hashes(run, step) for step in steps}:
        write_json(run / LEDGER, {"format_version": FORMAT_VERSION, "steps": saved(run) | new})


def catch_up(run: Location) -> None:
    """Record checkpoints that the ledger lacks: those of format 1, and one whose save was killed at the very end."""
    known, complete = saved(run), checkpoints(run)
    marked = {mark.parent for mark in run.glob(f"checkpoints/step-*/{UNFINISHED}")}
    note(run, [step for step, folder in complete.items() if step not in known or folder in marked])


def has_made(run: Location, step: int, kind: str, sha256: str) -> bool:
    if known := saved(run).get(step, {}).get(kind) or _hashes(run, step).get(kind):
        return known == sha256
    return began_in_format_1(run)  # format 1 kept no record of the checkpoints that it pruned


def check_nothing_is_lost(run: Location) -> None:
    """Raise an error if checkpoints are missing. Training would restart from earlier and overwrite what remains."""
    newest = max(checkpoints(run), default=0)
    for file in run.glob("checkpoints/step-" + "[0-9]" * 8 + "/*.safetensors"):
        folder = file.parent
        if file.name not in WEIGHT_FILES or int(folder.name.removeprefix("step-")) <= newest:
            continue
        # Check in this order, because a running trainer writes the manifest and then removes the marker.
        if not (folder / UNFINISHED).is_file() and not (folder / MANIFEST).is_file():
            instead = f"move the folder away to resume from step {newest:,}" if newest else "choose another folder"
            raise UserError(f"{folder} holds weights, but has lost its {MANIFEST}. Restore that, or {instead}.")
    if not newest and (reached := _reached(run)) and not checkpoints(run):
        raise UserError(
            f"{run} had reached step {reached:,}, but {run / 'checkpoints'} holds no checkpoint now. "
            "Restore them, or choose another folder to start afresh."
        )


def keep_the_log(run: Location, step: int) -> None:
    """Back up the metrics log if a checkpoint after `step` was deleted, because resuming truncates the log."""
    if (reached := max(saved(run), default=0)) > step and (run / METRICS).is_file():
        if not (copy := run / f"metrics-to-step-{reached:08d}.jsonl").is_file():
            write_bytes(copy, (run / METRICS).read_bytes())
        say(f"Warning: the checkpoint of step {reached:,} is gone, so the run goes back. {copy} keeps its log.")


def _hashes(run: Location, step: int) -> dict[str, str]:
    try:
        files = Manifest.from_file(checkpoint_folder(run, step) / MANIFEST, "checkpoint").files
    except FileNotFoundError:
        return {}
    return {WEIGHT_FILES[file.name]: file.sha256 for file in files if file.name in WEIGHT_FILES}


def _reached(run: Location) -> int:
    """Return a step that the run is known to have reached after saving a checkpoint, or 0."""
    if steps := saved(run):
        return max(steps)
    if not (run / SETTINGS).is_file():
        return 0
    logged, train = last_metrics(run).get("step", 0), Stored.from_file(run / SETTINGS, "run").settings["train"]
    if (run / MANIFEST).is_file():
        return logged or train["steps"]
    # Saves are asynchronous, but the second waits for the first, so after two intervals one must have completed.
    return logged if logged > 2 * train["checkpoint_every"] else 0


def began_in_format_1(run: Location) -> bool:
    return (run / SETTINGS).is_file() and format_1.began_in_it(Stored.from_file(run / SETTINGS, "run").settings)
