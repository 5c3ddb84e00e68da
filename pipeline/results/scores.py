"""Stored scores."""

import json
from dataclasses import dataclass
from typing import Any

from dit.weights.native import checkpoint_folder
from infra.storage.files import Location, read_json
from pipeline.folders import RUN, SAMPLES
from pipeline.manifests import MANIFEST
from pipeline.results.titles import title

SCORES = "scores"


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
