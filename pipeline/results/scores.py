"""Read the scores that are stored with samples."""

from dataclasses import dataclass
from typing import Any

from infra.errors import UserError
from infra.storage.files import Location, read_json
from pipeline.folders.manifests import MANIFEST
from pipeline.folders.output import RUN, SAMPLES
from pipeline.results.titles import title
from pipeline.shards.format import ShardManifest
from pipeline.training import ledger

SCORES = "scores"


@dataclass(frozen=True)
class StoredScore:
    folder: Location
    record: dict[str, Any]

    @property
    def values(self) -> dict[str, float]:
        """The numeric scores by key. The Fréchet distance or GenPPL comes first."""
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

    @property
    def against(self) -> str:
        """The reference or scorer, with a short hash. Two scores are comparable only if this is the same."""
        if self.is_text:
            name, identity = self.record["scorer"]["name"], self.record["scorer"]["sha256"]
        else:
            name, identity = self.record["reference"]["location"], self.record["reference"]["fingerprint"]
        return f"{name.rpartition('/')[2]} ({identity[:6]})"

    def title(self, key: str) -> str:
        return title(key, self.record["samples"]["count"])


def read_score(file: Location) -> dict[str, Any] | None:
    try:
        return read_json(file, None)
    except ValueError:
        raise UserError(f"{file} is damaged. Delete it to have it computed again.") from None


def scores_in(samples: Location) -> list[dict[str, Any]]:
    """Return the scores of the current samples, newest first. Rebuilding a shard may invalidate older scores."""
    names = sorted(file.name for file in samples.glob(f"{SCORES}/[!.]*.json"))
    records = [record for name in names if (record := read_score(samples / SCORES / name))]
    if records and (samples / MANIFEST).is_file():
        identity = ShardManifest.from_file(samples / MANIFEST, "samples", "texts").identity
        records = [record for record in records if record["samples"]["fingerprint"] == identity]
    return sorted(records, key=lambda record: record.get("time", ""), reverse=True)


def scores_of(run: Location, samples: Location) -> list[StoredScore]:
    return [StoredScore(samples, each) for each in scores_in(samples) if are_of(run, each["samples"]["settings"])]


def are_of(run: Location, sampling: dict[str, Any]) -> bool:
    """Return whether samples came from this run's weights, rather than from an earlier run at the same path."""
    weights = sampling["weights"]
    return ledger.has_made(run, weights["step"] or 0, weights["kind"], weights["sha256"])


def samples_homes(run: Location) -> tuple[Location, ...]:
    return (run / SAMPLES, run.parent / SAMPLES) if run.name == RUN else (run / SAMPLES,)


def sample_folders(homes: tuple[Location, ...]) -> list[Location]:
    """Return the sample folders, sorted by step."""
    return sorted((folder for home in homes for folder in home.glob("step-[0-9]*")), key=lambda folder: folder.name)


def newest_scores(run: Location, homes: tuple[Location, ...]) -> list[StoredScore]:
    """Return the scores of the latest step that has any."""
    found: list[StoredScore] = []
    for folder in reversed(sample_folders(homes)):
        if found and folder.name.split("-")[1] != found[0].folder.name.split("-")[1]:
            break
        found += scores_of(run, folder)
    return found
