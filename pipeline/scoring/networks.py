"""Choose the feature extractor, and name the scores that it gives."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from torch import nn

from dit.metrics import dinov2, inception
from infra.errors import UserError
from pipeline.identity.content import file_sha256, fingerprint
from pipeline.identity.networks import config_identity
from pipeline.settings.images import FidSettings

STAND_IN = "stand-in"


@dataclass(frozen=True)
class Network:
    name: str
    """The `features` setting, or STAND_IN for an Inception whose weights are not those of 2015."""
    weights: Path
    sha256: str

    @classmethod
    def fetch(cls, settings: FidSettings) -> Self:
        if settings.features == "inception":
            weights = settings.weights or inception.fetch_weights(file_sha256)
            if not weights.is_file():
                raise UserError(f"{weights} is not a file. Give the Inception weights from {inception.URL}.")
            sha256 = file_sha256(weights)
            return cls("inception" if sha256 == inception.SHA256 else STAND_IN, weights, sha256)
        hub_name, width = dinov2.MODELS[settings.features]
        weights = dinov2.fetch_weights(str(settings.weights or hub_name))
        if json.loads(weights.with_name("config.json").read_bytes()).get("hidden_size") != width:
            raise UserError(f"{weights.parent} is not {hub_name}, which --features {settings.features} stands for.")
        return cls(settings.features, weights, file_sha256(weights))

    @property
    def identity(self) -> str:
        return fingerprint(self.sha256, config_identity(self.weights.parent) if self.is_dinov2 else None)

    @property
    def is_dinov2(self) -> bool:
        return self.name in dinov2.MODELS

    def build(self) -> nn.Module:
        return (dinov2.DINOv2 if self.is_dinov2 else inception.Inception)(self.weights).eval()

    def prepare(self, pixels: np.ndarray) -> np.ndarray:
        return dinov2.resize(pixels) if self.is_dinov2 else pixels

    def name_scores(self, scores: dict[str, float]) -> dict[str, float]:
        """Name the scores. Only those of the 2015 Inception get the names that papers use, such as `fid`."""
        if self.name == "inception":
            return scores
        neutral = {"fid": "fd", "sfid": "spatial_fd", "inception_score": "classifier_score"}
        return {f"{neutral.get(key, key)}_{self.name.replace('-', '_')}": value for key, value in scores.items()}
