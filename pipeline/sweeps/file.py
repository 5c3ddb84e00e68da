"""A sweep file: a recipe, with the changes that make its trials and its evaluations."""

import math
import re
import unicodedata
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PositiveInt, field_validator

from infra.errors import UserError
from pipeline.identity.differences import flatten
from pipeline.settings.base import AnyPath, merge, validate
from pipeline.settings.recipe import Recipe, RecipeFile

MOST_CHANGES = 1000
_LONGEST_FOLDER_NAME = 100
_SCORING = ("fid.", "genppl.")


class SweepFile(RecipeFile):
    trials: Any = None
    """Changes to `model`, `langdit`, `train` and `components`: a grid of `setting: [values]`, or a list of mappings."""
    evaluations: Any = None
    """Changes to `sample`, `fid`, `genppl` and `components`, in the same two forms."""
    runs: list[AnyPath] = []  # noqa: RUF012
    """Existing runs or sweeps, to evaluate without training."""
    out: AnyPath | None = None
    """Gets a folder for each trial. Default: the file's name in the site's runs folder."""
    data: AnyPath | None = None
    """Where the shards are or go. Default: in `out`, or for the site's own data set in its data folder."""
    nodes: PositiveInt | None = None
    """Machines for each trial."""
    ranks_per_node: PositiveInt | None = None
    """Processes on each."""

    @field_validator("runs", mode="before")
    @classmethod
    def _one_or_many(cls, runs: Any) -> Any:
        return [runs] if isinstance(runs, str) else runs


class Change(NamedTuple):
    name: str
    layer: dict[str, Any]


def changes(given: Any, key: str, sections: tuple[str, ...], file: Path, flags: dict[str, Any]) -> list[Change]:
    """With nothing given there is one change, which changes nothing."""
    origin = f"{file}, `{key}`"
    if isinstance(given, dict):
        grid = {name: values if isinstance(values, list) else [values] for name, values in flatten(given).items()}
        count = math.prod(map(len, grid.values()))
        if not 0 < count <= MOST_CHANGES:
            raise UserError(f"{origin}: the grid has {count:,} points. It must have from 1 to {MOST_CHANGES:,}.")
        entries = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    elif given is None:
        entries = [{}]
    elif isinstance(given, list) and 0 < len(given) <= MOST_CHANGES and all(isinstance(e, dict) for e in given):
        entries = [flatten(entry) for entry in given]
    else:
        raise UserError(
            f"{origin}: it should be a grid of `setting: [values]`, or a list of up to {MOST_CHANGES:,} "
            "entries such as `- {setting: value}`."
        )
    return [_change(entry, sections, file, origin, flatten(flags)) for entry in entries]


def _change(entry: dict[str, Any], sections: tuple[str, ...], file: Path, origin: str, flags: dict[str, Any]) -> Change:
    name = entry.pop("name", None)
    layer = validate(
        Recipe, merge(*(_nested(setting, value) for setting, value in entry.items())), origin, file
    ).given()
    if foreign := [setting for setting in entry if setting.partition(".")[0] not in sections]:
        raise UserError(f"{origin}: `{foreign[0]}` cannot vary here. Only {', '.join(sections)} settings can.")
    # These others do not make other weights or samples.
    naming = {key: value for key, value in entry.items() if key != "sample.step" and not key.startswith(_SCORING)}
    if name is None and (overridden := naming.keys() & flags.keys()):
        raise UserError(f"{origin}: `{min(overridden)}` varies here, so a flag cannot set it for all. Edit the file.")
    words = [value if isinstance(value, str) else f"{key.rpartition('.')[2]}={value}" for key, value in naming.items()]
    return Change(" ".join(words) if name is None else str(name), layer)


def _nested(setting: str, value: Any) -> dict[str, Any]:
    section, _, rest = setting.partition(".")
    return {section: _nested(rest, value) if rest else value}


def folder_name(name: str) -> str:
    return (
        re.sub(r"[^\w.=+]+", "-", unicodedata.normalize("NFC", name))
        .strip("-.")
        .encode()[:_LONGEST_FOLDER_NAME]
        .decode(errors="ignore")
    )
