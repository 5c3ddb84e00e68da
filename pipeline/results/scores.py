"""Stored scores."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from dit.weights.native import checkpoint_folder
from infra.errors import Fault, UserError
from infra.storage.files import Location, read_json
from infra.telemetry.gauges import Labelled
from pipeline.folders import SAMPLES
from pipeline.manifests import MANIFEST

SCORES = "scores"
RUN = "run"
"""What `dit run` and sweeps call a run's folder. Its samples are beside it."""
_TITLES = {
    "sfid": "sFID",
    "inception_score": "Inception Score",
    "genppl": "GenPPL",
    "genppl_standard_error": "Standard error",
    "entropy": "Entropy",
    "scorer_entropy": "Entropy, scorer's tokens",
}


@dataclass(frozen=True)
class StoredScore:
    folder: Location
    record: dict[str, Any]

    @property
    def values(self) -> dict[str, float]:
        """The Fréchet distance or GenPPL comes first."""
        return {key: value for key, value in self.record.items() if isinstance(value, float)}

    @property
    def is_text(self) -> bool:
        return "genppl" in self.record

    @property
    def metric(self) -> str:
        return next(iter(self.values))

    @property
    def value(self) -> float:
        return self.values[self.metric]

    @property
    def sampling(self) -> dict[str, Any]:
        return self.record["samples"]["settings"]

    @property
    def step(self) -> int:
        return self.sampling["weights"]["step"] or 0

    def is_of(self, run: Location) -> bool:
        """False for the samples of an earlier run in that place, as far as the checkpoint is there to tell."""
        weights, manifest = self.sampling["weights"], read_json(checkpoint_folder(run, self.step) / MANIFEST, {})
        hashes = {file["name"]: file["sha256"] for file in manifest.get("files", ())}
        return hashes.get(f"{weights['kind']}.safetensors") in (None, weights["sha256"])

    def title(self, key: str) -> str:
        return title(key, self.record["samples"]["count"])


def title(key: str, count: int) -> str:
    if key != "fid":
        return _TITLES.get(key, key)
    return f"FID-{count // 1000}K" if count % 1000 == 0 else f"FID-{count}"


def sampler_title(name: str) -> str:
    return name.upper() if name in ("ddpm", "ddim") else name.title()


def describe_sampling(how: dict[str, Any]) -> str:
    """From the settings that samples record."""
    sampler = sampler_title(how["sampler"])
    if "temperature" in how:
        return f"{how['steps']} {sampler} steps, temperature {how['temperature']:g}"
    guidance = f", guidance {how['guidance']:g} on {how['guided_channels']} channels"
    if (interval := guidance_interval(how)) != (0, 1):
        guidance += " from {:g} to {:g}".format(*interval)
    return f"{how['steps']} {sampler} steps" + guidance * (how["guidance"] != 1)


def guidance_interval(how: dict[str, Any]) -> tuple[float, ...]:
    """Older samples do not name one."""
    return tuple(how.get("guidance_interval", (0.0, 1.0)))


def scores_in(samples: Location) -> list[dict[str, Any]]:
    names = sorted(file.name for file in samples.glob(f"{SCORES}/[!.]*.json"))
    return [json.loads((samples / SCORES / name).read_bytes()) for name in names]


def samples_homes(run: Location) -> tuple[Location, ...]:
    return (run / SAMPLES, run.parent / SAMPLES) if run.name == RUN else (run / SAMPLES,)


def sample_folders(homes: tuple[Location, ...]) -> list[Location]:
    """Oldest step first."""
    return sorted((folder for home in homes for folder in home.glob("step-[0-9]*")), key=lambda folder: folder.name)


def newest_scores(homes: tuple[Location, ...]) -> list[StoredScore]:
    """Those of the latest step that has any."""
    found: list[StoredScore] = []
    for folder in reversed(sample_folders(homes)):
        if found and folder.name.split("-")[1] != found[0].folder.name.split("-")[1]:
            break
        found += [StoredScore(folder, record) for record in scores_in(folder)]
    return found


class ScoreGauges:
    """A scrape shows what the last look found, and starts another in the background: storage may be slow."""

    def __init__(self, run: Location) -> None:
        self._homes, self._scores = samples_homes(run), list[StoredScore]()
        self._next_look = 0.0

    def by_name(self) -> dict[str, Labelled]:
        return {"score": self._values, "scored_step": lambda: [({}, score.step) for score in self._scores[:1]]}

    def _values(self) -> Iterator[tuple[dict[str, str], float]]:
        if time.monotonic() > self._next_look:
            self._next_look = float("inf")
            threading.Thread(target=self._look, daemon=True).start()
        latest = {
            (key, "-".join(score.folder.name.split("-")[2:])): value
            for score in self._scores
            for key, value in score.values.items()
        }
        return (({"metric": key, "variant": variant}, value) for (key, variant), value in latest.items())

    def _look(self) -> None:
        start = time.monotonic()
        with suppress(OSError, Fault, UserError, ValueError):
            self._scores = newest_scores(self._homes)
        self._next_look = start + 1000 * min(0.3, time.monotonic() - start)
