"""Weights to sample shards, a preview grid and, on request, ADM's .npz."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dit.models.dit import DiT
from dit.models.vae import VAE, vae_folder
from dit.objectives.ddpm.chain import Chain
from dit.objectives.ddpm.generate import generate
from dit.randomness import RowRandom
from dit.weights.loading import Weights, load_weights
from dit.weights.native import Description, checkpoints
from infra.background import Behind
from infra.errors import UserError
from infra.launch.local import count_ranks, launch
from infra.launch.rank import Rank
from infra.lease import Lease
from infra.telemetry.terminal import say
from pipeline.folders import Output, stored_settings
from pipeline.manifests import FileRecord, verify
from pipeline.settings import protocols
from pipeline.settings.stages import SampleSettings
from pipeline.shards import images
from pipeline.shards.images import NPZ, PREVIEW
from pipeline.shards.pieces import Example, Pieces
from pipeline.stages.options import DTYPES, Options, choose_compile, choose_precision, show_plan

DECODERS = {"ema": "stabilityai/sd-vae-ft-ema", "mse": "stabilityai/sd-vae-ft-mse"}
_MAY_CHANGE = ("weights.location", "protocol", "npz", "batch", "compile")
_TOKENS_AT_ONCE = {"cuda": 16384, "cpu": 2048}


def sample(model: Path, out: Path, settings: SampleSettings, options: Options) -> None:
    weights = _pinned_weights(model, out, settings)
    description, file, sha256 = weights.description, weights.file, weights.sha256
    del weights  # each rank loads its own
    settings = _resolve(settings, description)
    size = description.model.image_size
    named = {"location": str(file.resolve()), "kind": description.kind, "step": description.step, "sha256": sha256}
    recorded = settings.model_dump(mode="json", exclude={"step", "ema", "heads"})
    recorded |= {"size": size, "weights": named, "model": description.model.model_dump(mode="json")}
    pieces = Pieces(Output(out, "samples", recorded, _MAY_CHANGE), settings.count, settings.shard_size)
    pieces.output.check()
    exports = {PREVIEW: images.write_preview} | ({NPZ: images.write_npz} if settings.npz else {})
    if pieces.is_complete() and exports.keys() <= pieces.records().keys():
        say(f"{out} is already complete, with {settings.count:,} samples.")
        return
    todo = pieces.size_of(pieces.missing())
    pieces.output.check_space(size * size * (2 * todo + 3 * settings.count * settings.npz), "sampling")
    ranks = count_ranks(options.ranks_per_node)
    how = f"{settings.steps} {settings.sampler.upper()} steps, guidance {settings.guidance:g}, {settings.precision}"
    say(f"Sampling {todo:,} images from {file}: {how}." if todo else f"Writing {' and '.join(exports)}.")
    if options.dry_run:
        show_plan("sample", recorded)
        return

    fetch_decoder(str(settings.decoder))  # fetched once here, not by every rank
    with pieces.output.claim() as lease:
        if missing := pieces.missing():
            launch(_Sampler(file, sha256, settings, pieces, missing, lease).run, min(ranks, len(missing)))
        manifest = pieces.assemble()
        verify(out, manifest.files, manifest.remedy, checksum=True)
        for name, export in exports.items():
            export(out / name, manifest)
        exported = [FileRecord.of(out, name) for name in (PREVIEW, NPZ) if (out / name).exists()]
        pieces.commit(manifest.model_copy(update={"files": manifest.files + exported}), lease)
    say(f"{out} holds {settings.count:,} samples. Look at {out / PREVIEW}")


def _pinned_weights(model: Path, out: Path, settings: SampleSettings) -> Weights:
    """A folder that has samples keeps to their step, however far the run has come since."""
    step, stored = settings.step, stored_settings(out, "samples")
    available = checkpoints(model)
    if step is None and stored and stored["weights"]["step"] in available:
        step = stored["weights"]["step"]
        if step != max(available):
            say(f"{out} is for step {step:,}. To sample step {max(available):,}, choose another folder.")
    return load_weights(model, step=step, ema=settings.ema, heads=settings.heads)


def _resolve(settings: SampleSettings, description: Description) -> SampleSettings:
    classes = description.model.classes
    check_request(settings, classes, can_guide=classes not in description.latents.unseen_labels)
    protocol = settings.protocol
    if departures := protocols.departures(settings):
        say(f"These samples will not be labelled {protocol}: they differ from it in {', '.join(departures)}.")
        protocol = None
    decoder = settings.decoder or description.latents.vae
    chosen = {"decoder": DECODERS.get(decoder, decoder), "precision": choose_precision(settings.precision)}
    return settings.model_copy(update=chosen | {"protocol": protocol})


def fetch_decoder(name: str) -> None:
    vae_folder(DECODERS.get(name, name))


def check_request(settings: SampleSettings, classes: int, *, can_guide: bool) -> None:
    choose_compile(settings.compile)
    if settings.guidance != 1 and not can_guide:
        raise UserError("Guidance needs the null class, which a label dropout of 0 never trains. Use a guidance of 1.")
    if settings.classes and max(settings.classes) >= classes:
        raise UserError(f"--classes has {max(settings.classes)}, but this model's labels run from 0 to {classes - 1}.")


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
    file: Path
    sha256: str
    settings: SampleSettings
    pieces: Pieces
    missing: list[int]
    lease: Lease

    def run(self, rank: Rank) -> None:
        settings, device, mine = self.settings, rank.device, rank.share(self.missing)
        model, description, _, sha256 = load_weights(self.file, ema=settings.ema, heads=settings.heads)
        if sha256 != self.sha256:
            raise UserError(f"{self.file} has changed since sampling began. Choose another folder for the new weights.")
        precision, compile = choose_precision(settings.precision), choose_compile(settings.compile)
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
                writer.start(partial(self._write, piece, labels.tolist(), pixels))

    def _write(self, piece: int, labels: Sequence[int], pixels: Sequence[np.ndarray]) -> None:
        rows = zip(self.pieces.indices(piece), labels, pixels, strict=True)
        examples = [Example(f"{index:06d}", label, images.to_payload(image)) for index, label, image in rows]
        self.pieces.write(piece, examples, self.lease)
