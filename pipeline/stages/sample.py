"""Weights to sample shards, a preview grid and, on request, ADM's .npz."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dit.models.dit import DiT
from dit.models.vae import VAE, vae_folder
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.generate import generate
from dit.randomness import RowRandom
from dit.weights import native
from dit.weights.loading import load_weights
from dit.weights.native import Description
from infra.background import Behind
from infra.errors import UserError
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.rank import Rank
from infra.storage.files import Location, atomic, local_copy
from infra.storage.lease import Lease
from infra.telemetry.terminal import say
from pipeline.costs import sample_bytes
from pipeline.folders import Output, stored_settings
from pipeline.manifests import MANIFEST, FileRecord, verify
from pipeline.settings import protocols
from pipeline.settings.stages import Precision, SampleSettings
from pipeline.shards import images
from pipeline.shards.images import NPZ, PREVIEW
from pipeline.shards.pieces import Example, Guard, Pieces, count_receipts
from pipeline.stages.choices import DTYPES, choose_compile, choose_precision

DECODERS = {"ema": "stabilityai/sd-vae-ft-ema", "mse": "stabilityai/sd-vae-ft-mse"}
_MAY_CHANGE = ("weights.location", "protocol", "npz", "batch", "compile")
_TOKENS_AT_ONCE = {"cuda": 16384, "cpu": 2048}


class _Weights(NamedTuple):
    file: Location
    sha256: str
    description: Description


def pin_step(model: Location, out: Location, settings: SampleSettings) -> SampleSettings:
    """Fix which checkpoint is meant. A folder that has samples keeps to their step, however far the run has come."""
    if settings.step or not (available := native.checkpoints(model)):
        return settings
    stored, step = stored_settings(out, "samples"), max(available)
    if stored and stored["weights"]["step"] in available.keys() - {step}:
        say(f"{out} is for step {stored['weights']['step']:,}. To sample step {step:,}, choose another folder.")
        step = stored["weights"]["step"]
    return settings.model_copy(update={"step": step})


@dataclass(frozen=True, kw_only=True)
class Sample(Job):
    stage = "sample"

    model: Location
    settings: SampleSettings

    @property
    def piece_count(self) -> int:
        return -(-self.settings.count // self.settings.shard_size)

    def progress(self) -> int:
        return count_receipts(self.out)

    def downloads(self) -> list:
        decoder = self.settings.decoder
        if not decoder and (not self.settings.step or self.settings.step in native.checkpoints(self.model)):
            decoder = self._weights.description.latents.vae
        return [(vae_folder, DECODERS.get(decoder, decoder))] if decoder else []

    def finished(self) -> str | None:
        if not (self.out / MANIFEST).is_file():
            return None
        _, pieces = self._resolve("fp32")
        if pieces.is_complete() and self._exports.keys() <= pieces.records().keys():
            return f"{self.out} is already complete, with {self.settings.count:,} samples."
        return None

    def plan(self, machines: Machines) -> Plan:
        settings, pieces = self._resolve(choose_precision(None, machines.hardware))
        if departures := protocols.departures(self.settings):
            say(
                f"These samples will not be labelled {self.settings.protocol}: "
                f"they differ from it in {', '.join(departures)}."
            )
        size, todo = self._weights.description.model.image_size, pieces.size_of(pieces.missing())
        pieces.output.check_space(sample_bytes(size, todo, settings.count * settings.npz), "sampling")
        sampler = _Sampler(self._weights, settings, pieces, choose_compile(settings.compile, machines.hardware))
        how = f"{settings.steps} {settings.sampler.upper()} steps, guidance {settings.guidance:g}, {settings.precision}"
        work = f"Sampling {todo:,} images from {self._weights.file}: {how}."
        say(work if todo else f"Writing {' and '.join(self._exports)}.")
        finish = partial(self._finish, pieces)
        return Plan(pieces.output.settings, lambda launcher: pieces.make(launcher, sampler.run, finish))

    @property
    def _exports(self) -> dict[str, Any]:
        return {PREVIEW: images.write_preview} | ({NPZ: images.write_npz} if self.settings.npz else {})

    @cached_property
    def _weights(self) -> _Weights:
        """A run's weights are not read here: each rank checks what it loads against the manifest's hash."""
        settings = self.settings
        file, sha256 = native.weights_file(self.model, settings.step, settings.ema)
        if sha256 is None:
            with local_copy(file) as copy:
                _, description, _, sha256 = load_weights(copy, ema=settings.ema, heads=settings.heads)
        else:
            with file.open("rb") as stream:
                description = native.describe(file, native.read_metadata(file, stream))
        native.check_choice(self.model, description, settings.step, settings.ema)
        return _Weights(file, sha256, description)

    def _resolve(self, default_precision: Precision) -> tuple[SampleSettings, Pieces]:
        """A folder that has samples keeps to their precision, whatever device goes on with it."""
        settings, (file, sha256, description) = self.settings, self._weights
        model = description.model
        settings.check(model.classes, can_guide=model.classes not in description.latents.unseen_labels)
        decoder, stored = settings.decoder or description.latents.vae, stored_settings(self.out, "samples") or {}
        chosen = {
            "decoder": DECODERS.get(decoder, decoder),
            "precision": settings.precision or stored.get("precision", default_precision),
            "protocol": None if protocols.departures(settings) else settings.protocol,
        }
        settings = settings.model_copy(update=chosen)
        named = {"location": str(file.resolve()), "kind": description.kind, "step": description.step, "sha256": sha256}
        recorded = settings.model_dump(mode="json", exclude={"step", "ema", "heads"})
        recorded |= {"size": model.image_size, "weights": named, "model": model.model_dump(mode="json")}
        output = Output(self.out, "samples", recorded, _MAY_CHANGE)
        output.check()
        return settings, Pieces(output, settings.count, settings.shard_size)

    def _finish(self, pieces: Pieces, lease: Lease) -> None:
        manifest = pieces.assemble()
        verify(self.out, manifest.files, manifest.remedy, checksum=True)
        exported = {name: record for name, record in pieces.records().items() if name == NPZ}
        for name, export in self._exports.items():
            with atomic(self.out / name) as file:
                export(file, self.out, manifest)
                exported[name] = FileRecord.of(name, file)
        pieces.commit(manifest.model_copy(update={"files": [*manifest.files, *exported.values()]}), lease)
        say(f"{self.out} holds {self.settings.count:,} samples. Look at {self.out / PREVIEW}")


def choose_labels(settings: SampleSettings, description: Description, indices: Tensor) -> Tensor:
    trained = sorted(set(range(description.model.classes)) - set(description.latents.unseen_labels))
    classes = torch.tensor(settings.classes or trained)
    if settings.labels == "balanced":
        return classes[indices % len(classes)]
    return classes[RowRandom.of(indices, "sample", settings.seed).integers("label", len(classes))]


def prepare_for_sampling(model: DiT, device: torch.device, dtype: torch.dtype, compile: bool) -> DiT:
    model = model.cast_weights(dtype).to(device).eval().requires_grad_(False)
    if compile:
        for block in model.blocks:  # they share one compilation, where the whole model would take minutes
            block.compile(fullgraph=True, dynamic=False)
    return model


@dataclass(frozen=True)
class _Sampler:
    weights: _Weights
    settings: SampleSettings
    pieces: Pieces
    compile: bool

    def run(self, missing: list[int], guard: Guard, rank: Rank) -> None:
        settings, device, mine, compile = self.settings, rank.device, rank.share(missing), self.compile
        with local_copy(self.weights.file) as file:
            model, description, _, sha256 = load_weights(file, ema=settings.ema, heads=settings.heads)
        if sha256 != self.weights.sha256:
            raise UserError(
                f"{self.weights.file} does not match its checksum: it is damaged, or has changed since sampling "
                "began. Restore it, or choose another folder for new weights."
            )
        precision = settings.precision or "fp32"
        model = prepare_for_sampling(model, device, DTYPES[precision], compile)
        vae = VAE(str(settings.decoder), description.latents.scale, device, mixed=precision != "fp32", compile=compile)
        chain = Chain(settings.steps, device)
        batch = settings.batch or max(1, _TOKENS_AT_ONCE[device.type] // model.config.patches)

        with Behind() as writer, rank.progress("Samples", self.pieces.size_of(mine)) as advance:
            for piece in mine:
                indices = torch.tensor(self.pieces.indices(piece))
                labels = choose_labels(settings, description, indices)
                pixels: list[np.ndarray] = []
                for rows, y in zip(indices.split(batch), labels.split(batch), strict=True):
                    latents = generate(
                        model,
                        chain,
                        y.to(device),
                        RowRandom.of(rows.to(device), "sample", settings.seed),
                        sampler=settings.sampler,
                        guidance=settings.guidance,
                        guided_channels=settings.guided_channels,
                    )
                    pixels.extend(vae.decode(latents).cpu().numpy())
                    advance(len(rows))
                writer.start(partial(self._write, piece, guard, labels.tolist(), pixels))

    def _write(self, piece: int, guard: Guard, labels: Sequence[int], pixels: Sequence[np.ndarray]) -> None:
        rows = zip(self.pieces.indices(piece), labels, pixels, strict=True)
        examples = [Example(f"{index:06d}", label, images.to_payload(image)) for index, label, image in rows]
        self.pieces.write(piece, examples, guard)
