"""All that a report shows, as rows: a run's log, and each of its scores with what it was measured under."""

import json
from dataclasses import dataclass
from typing import Any, Self

from infra.storage.files import Location
from infra.telemetry.metrics import read_metrics
from pipeline.results.paper import paper_values
from pipeline.results.runs import Run
from pipeline.results.scores import StoredScore, sample_folders, scores_of
from pipeline.results.titles import guidance_interval
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.training import TrainSettings


@dataclass(frozen=True)
class History:
    run: Run
    log: list[dict[str, Any]]
    samples: list[Location]
    measurements: list["Measurement"]

    @classmethod
    def read(cls, run: Run) -> Self:
        samples = sample_folders(run.samples_homes)
        scores = [score for folder in samples for score in scores_of(run.folder, folder)]
        log = read_metrics(run.folder)
        measurements = [Measurement(run, each, _device_hours(run, log, each.step)) for each in scores]
        return cls(
            run, [row for row in log if row["loss"] is not None], samples, sorted(measurements, key=Measurement.order)
        )


def _device_hours(run: Run, log: list[dict[str, Any]], step: int) -> float:
    """Up to `step`, at each logged row's pace. Queues, start-up, validation and work lost to a kill are not in it."""
    assert run.settings
    in_a_step = run.settings["train"]["global_batch"] * getattr(run.model, "length", 1)
    seconds, done = 0.0, 0
    for row in log:
        pace = in_a_step / (row.get("images_per_second") or row["tokens_per_second"])
        seconds += (min(row["step"], step) - done) * pace * row.get("ranks", run.settings["ranks"])
        if (done := row["step"]) >= step:
            break
    return seconds / 3600


@dataclass(frozen=True)
class Measurement:
    run: Run
    score: StoredScore
    gpu_hours: float

    @property
    def conditions(self) -> dict[str, Any]:
        """Two scores compare only if these are equal, apart from the one that a figure varies."""
        sampling, record = self.score.sampling, self.score.record
        network = {"weights": sampling["weights"]["kind"], "sampled_in_fp8": sampling["precision"] == "fp8"}
        network["ema_width"] = sampling.get("ema_width")
        for choice in sampling.get("components", {}).values():
            network["sampler_settings"] = json.dumps(choice["settings"])
        if self.score.is_text:
            shared = ("count", "length", "sampler", "steps", "temperature", "seed")
            scorer = {f"scorer_{key}": record["scorer"][key] for key in ("name", "sha256", "counting")}
            return {name: sampling[name] for name in shared} | network | scorer
        names = ("count", "size", "sampler", "steps", "guidance", "guided_channels", "decoder", "labels", "classes")
        return {name: sampling[name] for name in (*names, "seed")} | {
            "guidance_interval": guidance_interval(sampling),
            "guide": sampling.get("guide", "null-class"),
            "guide_model": sampling.get("guide_model"),
            "guide_step": sampling.get("guide_step"),
            **network,
            "features": record["features"]["name"],
            "features_sha256": record["features"]["sha256"],
            "reference": record["reference"]["location"],
            "reference_count": record["reference"]["count"],
            "reference_fingerprint": record["reference"]["fingerprint"],
        }

    @property
    def decoder(self) -> str | None:
        """Its identity, which samples of format 1 do not have."""
        return self.score.sampling.get("inputs", {}).get("decoder")

    @property
    def axes(self) -> dict[str, float]:
        assert self.run.settings
        model, sampling, step = self.run.cost, self.score.sampling, self.score.step
        how = SampleSettings.model_construct(**sampling)
        calls = sampling.get("calls_per_step", 1 + (how.sampler == "heun"))  # Older samples did not record it.
        return {
            "step": step,
            "gflops": model.gflops,
            "parameters": model.parameters,
            "training_gflops": model.training_gflops(TrainSettings.model_construct(**self.run.settings["train"]), step),
            "gpu_hours": self.gpu_hours,
            "sampling_gflops": model.sampling_gflops(how, calls),
            "guidance": how.guidance,
            "ema_width": how.ema_width or 0,
        }

    @property
    def paper(self) -> dict[str, float]:
        return paper_values(self.run.settings or {}, self.score)

    def order(self) -> tuple:
        return self.score.step, self.score.sampling["steps"], self.score.sampling.get("guidance", 1)
