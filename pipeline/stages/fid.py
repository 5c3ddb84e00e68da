"""The `dit fid` stage scores samples against a reference, following ADM's protocol."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dit.metrics.frechet import Gaussian, frechet_distance
from dit.metrics.inception_score import inception_score
from dit.metrics.precision_recall import NEIGHBOURS, precision_recall
from infra.errors import UserError
from infra.launch.jobs import Machines, Plan
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.files import Location
from pipeline.identity.content import fingerprint, once_per_command
from pipeline.scoring.image_sets import ImageSet, open_image_set
from pipeline.scoring.networks import STAND_IN, Network
from pipeline.scoring.statistics import REFERENCE_POINTS, Extractor
from pipeline.settings.images import FidSettings
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.settings.splits import Split
from pipeline.shards.format import ShardManifest
from pipeline.stages.scoring import Question, Scoring

_DISTANCES = {"pooled": "fid", "spatial": "sfid"}
_FEWEST_TRUSTED_SAMPLES = 2048


@dataclass(frozen=True, kw_only=True)
class Score(Scoring):
    stage = "fid"

    reference: Location
    settings: FidSettings
    encoded_as: Location | None = None
    """The latent shards made from the reference. Images that were skipped in encoding are skipped here too."""

    def downloads(self) -> list:
        return [(Network.fetch, self.settings)]

    def plan(self, machines: Machines) -> Plan:
        samples, reference = self._open()
        counts = {"samples": samples.count, "reference": reference.count}
        return Plan(self.settings.model_dump(mode="json") | counts, self.answer)

    @property
    def request(self) -> dict[str, Any]:
        omitted = {"batch"} if self.settings.reference_split else {"batch", "reference_split"}  # to match older scores
        return self.settings.model_dump(mode="json", exclude=omitted) | {"reference": _location(self.reference)}

    def question(self) -> Question:
        (samples, reference), network = self._open(), Network.fetch(self.settings)
        stored = _Stored("pooled" in _stored_statistics(samples, network), uses_stored_statistics(reference, network))
        count = min(reference.count, self.settings.reference_count or reference.count)
        if stored.reference:
            count = min(count, REFERENCE_POINTS)
        identities = _identity(samples, samples.count), _identity(reference, count)

        def compute(launcher: Launcher) -> dict[str, Any]:
            samples.check(samples.count)
            compare = partial(_compare, self.settings, samples, reference, count, identities[1])
            return network.name_scores(launcher.run_independent(compare, 1)[0]) | {
                "features": {"name": network.name, "sha256": network.sha256},
                "samples": _describe(samples, samples.count, identities[0], stored.samples)
                | {"settings": samples.settings},
                "reference": _describe(reference, count, identities[1], stored.reference),
                "warnings": _warnings(network, samples, reference),
            }

        key = fingerprint(*identities, count, network.sha256, *["stored"] * stored.samples)
        known = {"samples": identities[0], "reference": identities[1], "features": network.identity}
        return Question(f"{network.name}-{key}", dict(known), compute)

    def _open(self) -> tuple[ImageSet, ImageSet]:
        settings = self.settings
        samples = open_image_set(self.out, settings.size)
        if samples.count < 2 or samples.size is None:
            raise UserError(f"A score needs at least 2 samples, but {self.out} has {samples.count}.")
        if settings.size not in (None, samples.size):
            raise UserError(f"--size crops only image folders, and {self.out} is at {samples.size} px. Leave it out.")
        split, skipped = settings.reference_split, frozenset[str]()
        if self.encoded_as:
            encoded = ShardManifest.read(self.encoded_as, "latents")
            split = split or encoded.settings.get("split")
            skipped = frozenset(name for each in encoded.shards for name in each.skipped)
        return samples, open_reference(self.reference, samples.size, split, skipped)


class _Stored(NamedTuple):
    """Whether each side comes with precomputed statistics."""

    samples: bool
    reference: bool


@once_per_command
def _identity(images: ImageSet, count: int) -> str:
    return images.identity(count)


@once_per_command
def open_reference(location: Location, size: int, split: Split | None, leave_out: Collection[str] = ()) -> ImageSet:
    reference = open_image_set(location, size, leave_out, split)
    if reference.size not in (None, size):
        raise UserError(f"The samples are {size} px, but {location} is {reference.size} px. Use one of their size.")
    return reference


def _stored_statistics(images: ImageSet, network: Network) -> dict[str, Gaussian]:
    """Return a file's precomputed statistics, which are valid only if the network is the 2015 Inception."""
    if network.name != "inception" or "pooled" not in images.statistics:
        return {}
    if images.statistics["pooled"].mean.shape != (2048,):
        raise UserError(f"`mu` in {images.location} does not have the 2,048 values of Inception's features.")
    return images.statistics


def uses_stored_statistics(reference: ImageSet, network: Network) -> bool:
    if _stored_statistics(reference, network):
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
    reference_identity: str,
    rank: Rank,
) -> dict[str, float]:
    device, network = rank.device, Network.fetch(settings)  # the weights may be at another path on this node
    extractor = Extractor(network, settings.batch, device)
    real = extractor.of_reference(reference, count, reference_identity) if count >= 2 else None
    generated = extractor.of_samples(samples)
    # As in ADM's evaluator, precomputed statistics on either side take precedence over those of the images.
    ours = generated.gaussians | _stored_statistics(samples, network)
    gaussians = (real.gaussians if real else {}) | _stored_statistics(reference, network)
    scores = {
        name: frechet_distance(ours[features], gaussians[features])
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


def _describe(images: ImageSet, count: int, identity: str, has_stored: bool) -> dict[str, Any]:
    described = {"location": _location(images.location), "count": count, "size": images.size, "fingerprint": identity}
    return described | {"statistics": "stored" if has_stored else "computed"}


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
