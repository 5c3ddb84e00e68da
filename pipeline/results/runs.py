"""Finding the runs in a folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter

from dit.models.config import DiTConfig
from dit.models.langdit_config import LangDiTConfig
from infra.background import prefetch
from infra.errors import UserError
from infra.storage.files import Location, locate, subfolders_and_files
from pipeline.folders.manifests import Stored
from pipeline.folders.output import RUN, SAMPLES, SETTINGS, SWEEP, is_our_folder, run_name
from pipeline.planning.costs import Cost
from pipeline.results.scores import samples_homes
from pipeline.settings.training import TrainSettings

_CONFIGS: TypeAdapter[Any] = TypeAdapter(DiTConfig | LangDiTConfig)
_WHY_NONE = "If a Slurm job has ended without making one, its log, such as slurm-JOB.out, says why."
_DEPTH = 3  # the runs folder, a sweep, a trial


@dataclass(frozen=True)
class Run:
    name: str
    folder: Location
    samples_homes: tuple[Location, ...]
    evaluations: tuple[str, ...] = ()
    """The folders of samples that its sweep wants."""
    changes: dict[str, Any] = field(default_factory=dict)
    """The settings that its sweep varies."""

    @cached_property
    def settings(self) -> dict[str, Any] | None:
        """None for a trial that has not started."""
        try:
            return Stored.from_file(self.folder / SETTINGS, "run").settings
        except FileNotFoundError:
            return None

    @cached_property
    def model(self) -> DiTConfig | LangDiTConfig:
        assert self.settings
        return _CONFIGS.validate_python(self.settings["model"])

    @cached_property
    def cost(self) -> Cost:
        """Older runs did not record it."""
        assert self.settings
        if "cost" in self.settings:
            return Cost(**self.settings["cost"])
        return Cost.of(self.model, TrainSettings.model_construct(**self.settings["train"]))


def record_sweep(out: Location, trials: Sequence[tuple[str, Location, Location, Sequence[str], dict]]) -> None:
    """Store each trial's name, its folder in the sweep, its run, the names of its evaluations, and its changes."""
    if (out / SWEEP).is_file():
        Stored.from_file(out / SWEEP, "sweep")  # it refuses another program's file of that name
    listed = [
        {
            "name": name,
            "folder": folder.name,
            "run": None if run == folder / RUN else str(run.resolve()),
            "evaluations": list(wanted),
            "changes": changes,
        }
        for name, folder, run, wanted, changes in trials
    ]
    Stored(kind="sweep", settings={"trials": listed}).to_file(out / SWEEP)


def find_runs(folder: Location, *, required: bool = True) -> list[Run]:
    if not (runs := _search(folder.resolve(), "", _DEPTH)) and required:
        problem = "holds no run" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Give a run, a sweep, or a folder of them. " + _WHY_NONE)
    return runs


def _search(folder: Location, name: str, depth: int) -> list[Run]:
    subfolders, files = subfolders_and_files(folder)
    if SWEEP in files:
        trials = Stored.from_file(folder / SWEEP, "sweep").settings["trials"]
        return [
            Run(
                f"{name}/{trial['name']}" if name else trial["name"],
                locate(trial["run"]) if trial["run"] else folder / trial["folder"] / RUN,
                (folder / trial["folder"] / SAMPLES,),
                tuple(trial["evaluations"]),
                trial.get("changes", {}),
            )
            for trial in trials
        ]
    if SETTINGS in files:
        if not is_our_folder(folder, "run"):
            return []
        name = name.removesuffix(f"/{RUN}") if name not in ("", RUN) else run_name(folder)
        return [Run(name, folder, samples_homes(folder))]
    children = sorted(child for child in subfolders if (depth or child == RUN) and not child.startswith("."))

    def search(child: str) -> list[Run]:
        return _search(folder / child, f"{name}/{child}" if name else child, max(0, depth - 1))

    return [run for runs in prefetch(search, children, threads=8, depth=16) for run in runs]
