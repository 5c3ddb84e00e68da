"""Samples and a reference to a score, by ADM's protocol."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from dit.metrics.frechet import frechet_distance
from dit.metrics.inception_score import inception_score
from dit.metrics.precision_recall import NEIGHBOURS, precision_recall
from infra.errors import UserError
from infra.launch.jobs import Machines, Plan
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.files import Location
from pipeline.manifests import fingerprint
from pipeline.scoring.image_sets import ImageSet, open_image_set
from pipeline.scoring.networks import STAND_IN, Network
from pipeline.scoring.statistics import REFERENCE_POINTS, Extractor
from pipeline.settings.images import FidSettings
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.settings.splits import Split
from pipeline.shards.format import ShardManifest
from pipeline.stages.scoring import Scoring

_DISTANCES = {"pooled": "fid", "spatial": "sfid"}
_FEWEST_TRUSTED_SAMPLES = 2048


@dataclass(frozen=True, kw_only=True)
class Score(Scoring):
    stage, scored_kind = "fid", "samples"

    reference: Location
    settings: FidSettings
    encoded_as: Location | None = None
    """Latent shards of the reference. The images that they left out are left out here too."""

    def downloads(self) -> list:
        return [(Network.fetch, self.settings)]

    def plan(self, machines: Machines) -> Plan:
        settings = self.settings
        samples = open_image_set(self.out, settings.size)
        if samples.count < 2 or samples.size is None:
            raise UserError(f"A score needs at least 2 samples, but {self.out} has {samples.count}.")
        if settings.size not in (None, samples.size):
            raise UserError(f"--size crops only image folders, and {self.out} is at {samples.size} px. Leave it out.")
        split, skipped = settings.reference_split, set[str]()
        if self.encoded_as:
            encoded = ShardManifest.read(self.encoded_as, "latents")
            split = split or encoded.settings.get("split")
            skipped = {name for each in encoded.shards for name in each.skipped}
        reference = open_reference(self.reference, samples.size, split, skipped)
        counts = {"samples": samples.count, "reference": reference.count}
        return Plan(settings.model_dump(mode="json") | counts, partial(self._score, samples, reference))

    @property
    def request(self) -> dict[str, Any]:
        unsaid = {"batch"} if self.settings.reference_split else {"batch", "reference_split"}  # as older scores have it
        return self.settings.model_dump(mode="json", exclude=unsaid) | {"reference": _location(self.reference)}

    def _score(self, samples: ImageSet, reference: ImageSet, launcher: Launcher) -> dict[str, Any]:
        network = Network.fetch(self.settings)
        use_stored = uses_stored_statistics(reference, network)
        count = min(reference.count, self.settings.reference_count or reference.count)
        if use_stored:
            count = min(count, REFERENCE_POINTS)
        key = fingerprint(samples.identity, reference.identity, count, network.sha256)

        def compute() -> dict[str, Any]:
            samples.check(samples.count)
            compare = partial(_compare, self.settings, samples, reference, count, use_stored)
            return network.name_scores(launcher.apart(compare, 1)[0]) | {
                "features": {"name": network.name, "sha256": network.sha256},
                "samples": _describe(samples, samples.count) | {"settings": samples.settings},
                "reference": _describe(reference, count) | {"statistics": "stored" if use_stored else "computed"},
                "warnings": _warnings(network, samples, reference),
            }

        return self.stored_or(compute, f"{network.name}-{key}", is_ours=bool(samples.settings))


def open_reference(location: Location, size: int, split: Split | None, leave_out: Collection[str] = ()) -> ImageSet:
    reference = open_image_set(location, size, leave_out, split)
    if reference.size not in (None, size):
        raise UserError(f"The samples are {size} px, but {location} is {reference.size} px. Use one of their size.")
    return reference


def uses_stored_statistics(reference: ImageSet, network: Network) -> bool:
    """A file's statistics are the 2015 Inception's, and mean nothing beside another network's."""
    if network.name == "inception" and "pooled" in reference.statistics:
        if reference.statistics["pooled"].mean.shape != (2048,):
            raise UserError(f"`mu` in {reference.location} does not have the 2,048 values of Inception's features.")
        return True
    if reference.count < 2:
        raise UserError(
            f"{reference.location} has {reference.count} images, and only the 2015 Inception can use stored "
            "statistics. Give a reference with at least 2 images."
        )
    return False


def _compare(
    settings: FidSettings,
    samples: ImageSet,
    reference: ImageSet,
    count: int,
    use_stored: bool,
    rank: Rank,
) -> dict[str, float]:
    device = rank.device
    extractor = Extractor(Network.fetch(settings), settings.batch, device)  # this node may have a cache of its own
    real = extractor.of_reference(reference, count) if count >= 2 else None
    generated = extractor.of_samples(samples)
    gaussians = (real.gaussians if real else {}) | (reference.statistics if use_stored else {})
    scores = {
        name: frechet_distance(generated.gaussians[features], gaussians[features])
        for features, name in _DISTANCES.items()
        if features in gaussians
    }
    if generated.logits is not None:
        scores["inception_score"] = inception_score(generated.logits)
    if real and min(count, samples.count) > NEIGHBOURS:
        scores["precision"], scores["recall"] = precision_recall(generated.points.to(device), real.points.to(device))
    return scores


def _location(images: Location) -> str:
    return str(images if images == EMBEDDED_SOURCE else images.resolve())


def _describe(images: ImageSet, count: int) -> dict[str, Any]:
    return {"location": _location(images.location), "count": count, "size": images.size, "fingerprint": images.identity}


def _warnings(network: Network, samples: ImageSet, reference: ImageSet) -> list[str]:
    warnings = []
    if network.name == STAND_IN:
        warnings.append(f"{network.weights} is not the 2015 Inception, so no published score is comparable with these.")
    if reference.statistics and network.name != "inception":
        warnings.append("The reference's stored statistics are the 2015 Inception's, so only its images were used.")
    if samples.count < _FEWEST_TRUSTED_SAMPLES:
        warnings.append(
            f"With only {samples.count:,} samples a Fréchet distance is noisy and biased upwards. "
            "Compare it only with scores of the same count."
        )
    return warnings
