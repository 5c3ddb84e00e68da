"""All that a report shows, as rows: a run's log, and each of its scores with what it was measured under."""

from dataclasses import dataclass
from typing import Any, Self

from infra.storage.files import Location
from infra.telemetry.metrics import read_metrics
from pipeline import costs
from pipeline.results.paper import paper_values
from pipeline.results.runs import Run
from pipeline.results.scores import StoredScore, sample_folders, scores_in


@dataclass(frozen=True)
class History:
    run: Run
    log: list[dict[str, Any]]
    samples: list[Location]
    measurements: list["Measurement"]

    @classmethod
    def read(cls, run: Run) -> Self:
        samples = sample_folders(run.samples_homes)
        scores = (StoredScore(folder, record) for folder in samples for record in scores_in(folder))
        measurements = sorted(
            (Measurement(run, score) for score in scores if score.is_of(run.folder)), key=Measurement.order
        )
        return cls(run, [row for row in read_metrics(run.folder) if row["loss"] is not None], samples, measurements)


@dataclass(frozen=True)
class Measurement:
    run: Run
    score: StoredScore

    @property
    def conditions(self) -> dict[str, Any]:
        """Two scores compare only if these are equal, apart from the one that a figure varies."""
        sampling, record = self.score.sampling, self.score.record
        network = {"weights": sampling["weights"]["kind"], "sampled_in_fp8": sampling["precision"] == "fp8"}
        if self.score.is_text:
            shared = ("count", "length", "sampler", "steps", "temperature", "seed")
            scorer = {f"scorer_{key}": record["scorer"][key] for key in ("name", "sha256", "counting")}
            return {name: sampling[name] for name in shared} | network | scorer
        names = ("count", "size", "sampler", "steps", "guidance", "guided_channels", "decoder", "labels", "classes")
        return {name: sampling[name] for name in (*names, "seed")} | {
            **network,
            "features": record["features"]["name"],
            "features_sha256": record["features"]["sha256"],
            "reference": record["reference"]["location"],
            "reference_count": record["reference"]["count"],
            "reference_fingerprint": record["reference"]["fingerprint"],
        }

    @property
    def axes(self) -> dict[str, float]:
        assert self.run.settings
        model, sampling, step = self.run.model, self.score.sampling, self.score.step
        guidance = sampling.get("guidance", 1)
        return {
            "step": step,
            "gflops": model.gflops,
            "parameters": model.parameters,
            "training_gflops": costs.training_gflops(model, self.run.settings["train"]["global_batch"], step),
            "sampling_gflops": costs.sampling_gflops(model, sampling["steps"], guidance),
            "guidance": guidance,
        }

    @property
    def paper(self) -> dict[str, float]:
        return paper_values(self.run.settings or {}, self.score)

    def order(self) -> tuple:
        return self.score.step, self.score.sampling["steps"], self.score.sampling.get("guidance", 1)
