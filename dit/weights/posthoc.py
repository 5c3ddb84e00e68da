"""Post-hoc EMA: any average of a run's weights, mixed from those that it saved.

A profile weighs update k by k^gamma, up to its last update n. Its width is its standard deviation over n.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dit.errors import WeightsError
from dit.weights.native import Description, PathLike, checkpoints

WIDTHS = {"ema-0.05": 0.05, "ema-0.10": 0.10}
"""The averages that training keeps, by the names of their files."""
LONGEST = 0.288
"""The width of the mean of all updates is just over this."""


def exponent(width: float) -> float:
    """Solve width^2 = (gamma + 1) / ((gamma + 2)^2 (gamma + 3)) for gamma."""
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


def mixture(saved: Sequence[tuple[int, float]], wanted: tuple[int, float]) -> tuple[list[float], float]:
    """Fit the `saved` profiles to the `wanted` one, each as (updates, width). Return their shares and the error."""
    n, gamma = np.array([(updates, exponent(width)) for updates, width in (*saved, wanted)], np.float64).T
    later_gamma = np.where(n[:, None] > n, gamma[:, None], gamma)
    earlier, later = np.minimum.outer(n, n), np.maximum.outer(n, n)
    products = np.outer(gamma + 1, gamma + 1) * (earlier / later) ** later_gamma
    products /= (gamma[:, None] + gamma + 1) * later
    # Two checkpoints may have the same count of updates, which would make the system singular.
    shares = np.linalg.lstsq(products[:-1, :-1], products[:-1, -1], rcond=1e-12)[0]
    difference = np.append(shares / shares.sum(), -1)
    return difference[:-1].tolist(), float(np.sqrt(max(0, difference @ products @ difference) / products[-1, -1]))


class Part[Place](NamedTuple):
    file: Place
    sha256: str
    share: float


class Average[Place](NamedTuple):
    width: float
    parts: tuple[Part[Place], ...]
    error: float
    """How far the mixture's profile is from the wanted one, relative to its norm."""


def average_for[Place: PathLike](file: Place, description: Description, width: float) -> Average[Place]:
    """Use this file's checkpoint and the snapshots before it. Other checkpoints will be pruned, so are left out."""
    if description.kind != "ema":
        raise WeightsError("`ema_width` chooses an EMA, so it cannot go with the raw weights.")
    checkpoint = file.parent.resolve()
    if not 0 < width <= LONGEST:
        raise WeightsError(f"`ema_width` must be over 0 and at most {LONGEST}, not {width:g}.")
    found, files, profiles = checkpoints(checkpoint.parent.parent), [], []
    if checkpoint.name not in (folder.name for folder in found.values()):
        raise WeightsError("`ema_width` needs a run, or a checkpoint that is still in its run.")
    for folder in found.values():
        manifest, is_last = json.loads((folder / "manifest.json").read_bytes()), folder.name == checkpoint.name
        hashes = {entry["name"]: entry["sha256"] for entry in manifest["files"]}
        for part, own_width in WIDTHS.items() if is_last or manifest["snapshot"] else ():
            if (name := f"{part}.safetensors") not in hashes:
                raise WeightsError(f"{folder} has no {name}. `ema_width` needs a run trained with `posthoc_ema`.")
            files.append((folder / name, hashes[name]))
            profiles.append((max(1, manifest["updates"]), own_width))
        if is_last:
            break
    shares, error = mixture(profiles, (profiles[-1][0], width))
    return Average(width, tuple(Part(*file, share) for file, share in zip(files, shares, strict=True)), error)
