"""`saved.json`: the weights that a run has ever saved. It tells a missing checkpoint from one that never was."""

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
"""A file in a checkpoint's folder while that is being written or removed. Only such a folder is ever cleared."""


def saved(run: Location) -> dict[int, dict[str, str]]:
    """By step, the SHA-256 of the `ema` and the `raw` weights."""
    try:
        return {int(step): hashes for step, hashes in read_json(run / LEDGER, {"steps": {}})["steps"].items()}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{run / LEDGER} is damaged. Restore it from a copy, or delete it.") from None


def note(run: Location, steps: Iterable[int]) -> None:
    """Of complete checkpoints. Only the lease's holder may call this."""
    if new := {step: _hashes(run, step) for step in steps}:
        write_json(run / LEDGER, {"format_version": FORMAT_VERSION, "steps": saved(run) | new})


def catch_up(run: Location) -> None:
    """With the checkpoints of format 1, and one whose save was killed at its very end."""
    known, complete = saved(run), checkpoints(run)
    marked = {mark.parent for mark in run.glob(f"checkpoints/step-*/{UNFINISHED}")}
    note(run, [step for step, folder in complete.items() if step not in known or folder in marked])


def has_made(run: Location, step: int, kind: str, sha256: str) -> bool:
    if known := saved(run).get(step, {}).get(kind) or _hashes(run, step).get(kind):
        return known == sha256
    return began_in_format_1(run)  # it kept no record of the checkpoints that it pruned


def check_nothing_is_lost(run: Location) -> None:
    """Training would otherwise start again below the loss, and write over what is left."""
    newest = max(checkpoints(run), default=0)
    for file in run.glob("checkpoints/step-" + "[0-9]" * 8 + "/*.safetensors"):
        folder = file.parent
        if file.name not in WEIGHT_FILES or int(folder.name.removeprefix("step-")) <= newest:
            continue
        # In this order, as a live trainer writes the manifest and then removes the mark.
        if not (folder / UNFINISHED).is_file() and not (folder / MANIFEST).is_file():
            instead = f"move the folder away to resume from step {newest:,}" if newest else "choose another folder"
            raise UserError(f"{folder} holds weights, but has lost its {MANIFEST}. Restore that, or {instead}.")
    if not newest and (reached := _reached(run)) and not checkpoints(run):
        raise UserError(
            f"{run} had reached step {reached:,}, but {run / 'checkpoints'} holds no checkpoint now. "
            "Restore them, or choose another folder to start afresh."
        )


def keep_the_log(run: Location, step: int) -> None:
    """Before resuming from `step`, if a later checkpoint has been taken away: the log is about to be cut back."""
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
    """A step that it is known to have saved, or 0."""
    if steps := saved(run):
        return max(steps)
    if not (run / SETTINGS).is_file():
        return 0
    logged, train = last_metrics(run).get("step", 0), Stored.from_file(run / SETTINGS, "run").settings["train"]
    if (run / MANIFEST).is_file():
        return logged or train["steps"]
    # A save runs behind the steps, but the second one waits for the first.
    return logged if logged > 2 * train["checkpoint_every"] else 0


def began_in_format_1(run: Location) -> bool:
    return (run / SETTINGS).is_file() and format_1.began_in_it(Stored.from_file(run / SETTINGS, "run").settings)
