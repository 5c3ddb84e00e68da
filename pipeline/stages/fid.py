"""Samples and a reference to a score, by ADM's protocol."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dit.metrics.frechet import frechet_distance
from dit.metrics.inception_score import inception_score
from dit.metrics.precision_recall import NEIGHBOURS, precision_recall
from infra.devices import default_device
from infra.errors import Fault, UserError
from infra.storage import write_json
from infra.telemetry.terminal import say
from pipeline.manifests import FORMAT_VERSION, fingerprint
from pipeline.scoring.image_sets import ImageSet, open_image_set
from pipeline.scoring.networks import STAND_IN, Network
from pipeline.scoring.statistics import REFERENCE_POINTS, Extractor
from pipeline.settings.site import EMBEDDED_SOURCE
from pipeline.settings.stages import FidSettings
from pipeline.stages.options import Options, show_plan

_DISTANCES = {"pooled": "fid", "spatial": "sfid"}
_FEWEST_TRUSTED_SAMPLES = 2048


def fid(
    samples_path: Path, reference_path: Path, settings: FidSettings, options: Options, leave_out: Collection[str] = ()
) -> dict[str, Any] | None:
    """The scores, with everything that they depend on. A dry run gives None.

    `leave_out` names images of the reference.
    """
    samples = open_image_set(samples_path, settings.size)
    if samples.count < 2 or samples.size is None:
        raise UserError(f"A score needs at least 2 samples, but {samples_path} has {samples.count}.")
    if settings.size not in (None, samples.size):
        raise UserError(f"--size crops only image folders, and {samples_path} is at {samples.size} px. Leave it out.")
    reference = open_reference(reference_path, samples.size, leave_out)
    if options.dry_run:
        show_plan("fid", settings.model_dump(mode="json") | {"samples": samples.count, "reference": reference.count})
        return None

    network = Network.fetch(settings)
    use_stored = uses_stored_statistics(reference, network)
    count = min(reference.count, settings.reference_count or reference.count)
    if use_stored:
        count = min(count, REFERENCE_POINTS)
    key = fingerprint(samples.identity, reference.identity, count, network.sha256)
    file = _scores_folder(samples) / f"{network.name}-{key}.json"
    if file.exists():
        return json.loads(file.read_bytes())

    samples.check(samples.count)
    scores = _score(Extractor(network, settings.batch), samples, reference, count, use_stored)
    record = network.name_scores(scores) | {
        "format_version": FORMAT_VERSION,
        "features": {"name": network.name, "sha256": network.sha256},
        "samples": _describe(samples, samples.count) | {"settings": samples.settings},
        "reference": _describe(reference, count) | {"statistics": "stored" if use_stored else "computed"},
        "warnings": _warnings(network, samples, reference),
    }
    try:
        write_json(file, record)
    except Fault as fault:  # the samples may be someone else's, and read-only
        say(f"The score is not stored. {fault}")
    return record


def open_reference(location: Path, size: int, leave_out: Collection[str] = ()) -> ImageSet:
    reference = open_image_set(location, size, leave_out)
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


def _score(
    extractor: Extractor, samples: ImageSet, reference: ImageSet, count: int, use_stored: bool
) -> dict[str, float]:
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
        device = default_device()
        scores["precision"], scores["recall"] = precision_recall(generated.points.to(device), real.points.to(device))
    return scores


def _scores_folder(samples: ImageSet) -> Path:
    """Inside our own folders, and beside anyone else's."""
    if samples.settings:
        return samples.location / "scores"
    location = samples.location.resolve()
    return location.with_name(f"{location.name}.scores")


def _describe(images: ImageSet, count: int) -> dict[str, Any]:
    location = images.location if images.location == EMBEDDED_SOURCE else images.location.resolve()
    return {"location": str(location), "count": count, "size": images.size, "fingerprint": images.identity}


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
