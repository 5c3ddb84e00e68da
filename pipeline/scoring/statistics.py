"""Extract feature statistics from a set of images. A reference's statistics are cached on disk."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dit.kernels.float32 import exact_float32
from dit.metrics.frechet import Gaussian, Moments
from infra.background import prefetch
from infra.devices import cpu_cores
from infra.errors import Fault
from infra.storage.files import write_bytes
from infra.telemetry.terminal import progress, say
from pipeline.identity.code import current_code
from pipeline.identity.content import fingerprint
from pipeline.scoring.image_sets import ImageSet
from pipeline.scoring.networks import Network
from pipeline.settings.site import cache_folder

REFERENCE_POINTS = 10_000
"""The number of reference images that precision and recall use, as in ADM's reference files."""
_FITTED = ("pooled", "spatial")
_ROWS_PER_UPDATE = 512  # a covariance update costs nearly the same for one row as for hundreds


@dataclass(frozen=True)
class Statistics:
    gaussians: dict[str, Gaussian]
    points: Tensor
    """The pooled features, for precision and recall."""
    logits: Tensor | None = None


class Extractor:
    def __init__(self, network: Network, batch: int | None, device: torch.device) -> None:
        self.network, self.device = network, device
        self.batch = batch or (128 if self.device.type == "cuda" else 8)

    @cached_property
    def module(self) -> nn.Module:
        return self.network.build().to(self.device)

    def of_samples(self, samples: ImageSet) -> Statistics:
        return self._extract("Samples", samples, samples.count, keep=samples.count)

    def of_reference(self, reference: ImageSet, count: int, identity: str) -> Statistics:
        key = fingerprint(identity, count, self.network.identity, current_code().sources["dit/metrics"])
        cache = cache_folder() / f"{key}.safetensors"
        try:
            stored = load_file(cache)
        except (FileNotFoundError, SafetensorError):
            reference.check(count)
            statistics = self._extract("Reference images", reference, count, keep=REFERENCE_POINTS)
            _store(cache, statistics)
            return statistics
        fitted = [name for name in _FITTED if f"{name}.mean" in stored]
        gaussians = {name: Gaussian(stored[f"{name}.mean"], stored[f"{name}.covariance"]) for name in fitted}
        return Statistics(gaussians, stored["points"])

    def _extract(self, label: str, images: ImageSet, count: int, keep: int) -> Statistics:
        moments: dict[str, Moments] = {}
        kept: dict[str, list[Tensor]] = defaultdict(list)
        seen = 0
        for outputs in self._outputs(label, images, count):
            for name, values in outputs.items():
                if name in _FITTED:
                    moments[name] = moments.get(name) or Moments(values.shape[1], self.device)
                    moments[name].add(values)
                if name != "spatial" and seen < keep:
                    kept[name].append(values[: keep - seen].cpu())
            seen += len(outputs["pooled"])
        gaussians = {name: fitted.gaussian() for name, fitted in moments.items()}
        return Statistics(gaussians, torch.cat(kept["pooled"]), torch.cat(kept["logits"]) if kept["logits"] else None)

    def _outputs(self, label: str, images: ImageSet, count: int) -> Iterator[dict[str, Tensor]]:
        module = self.module
        prepared = prefetch(self.network.prepare, images.images(count), threads=min(cpu_cores(), 8), depth=self.batch)
        with progress(label, count) as advance:
            while group := list(islice(prepared, max(self.batch, _ROWS_PER_UPDATE))):
                outputs = []
                for start in range(0, len(group), self.batch):
                    pixels = torch.from_numpy(np.stack(group[start : start + self.batch]))
                    with torch.no_grad(), exact_float32():
                        # Clone, because DINOv2's output is a view that would keep all of its tokens in memory.
                        outputs.append({name: x.clone() for name, x in module(pixels.to(self.device)).items()})
                    advance(len(pixels))
                yield {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}


def _store(cache: Path, statistics: Statistics) -> None:
    tensors = {"points": statistics.points}
    for name, (mean, covariance) in statistics.gaussians.items():
        tensors |= {f"{name}.mean": mean, f"{name}.covariance": covariance}
    try:
        write_bytes(cache, save(tensors))
    except Fault as fault:  # a failure to cache must not waste hours of feature extraction
        say(f"The reference's statistics are not cached. {fault}")
