"""Images to latent shards."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT
from dit.models.vae import VAE, vae_folder
from dit.weights.native import LATENT_SCALE
from infra.background import Behind, ahead
from infra.devices import has_fast_bf16
from infra.errors import UserError
from infra.launch.local import count_ranks, launch
from infra.launch.rank import Rank
from infra.lease import Lease
from infra.telemetry.terminal import say
from pipeline.folders import Output
from pipeline.manifests import fingerprint
from pipeline.settings.stages import EncodeSettings
from pipeline.shards import latents
from pipeline.shards.format import shard_name
from pipeline.shards.pieces import Example, Pieces
from pipeline.sources.pixels import Unreadable
from pipeline.sources.source import Source
from pipeline.stages.options import Options, choose_compile, show_plan

_MAY_CHANGE = ("source.location", "skip_unreadable", "batch", "compile")
_TAR_BYTES_PER_EXAMPLE = 2048


def encode(source: Source, out: Path, settings: EncodeSettings, options: Options) -> None:
    pieces = Pieces(_output(source, out, settings), len(source.entries), settings.shard_size)
    pieces.output.check()
    _check_unchanged(source, pieces)
    if pieces.is_complete():
        say(f"{out} is already complete, with {pieces.manifest().count:,} images.")
        return
    todo = pieces.size_of(pieces.missing())
    values = latents.VIEWS * latents.MOMENTS * LATENT_CHANNELS * (settings.size // PIXELS_PER_LATENT) ** 2
    needed = todo * (2 * values + _TAR_BYTES_PER_EXAMPLE)
    pieces.output.check_space(needed, "encoding")
    ranks = count_ranks(options.ranks_per_node)
    choose_compile(settings.compile)
    say(f"Encoding {todo:,} images at {settings.size} px from {source.location} into {out} ({needed / 1e6:,.0f} MB).")
    names = [source.classes[label] for label in sorted({entry.label for entry in source.entries})]
    say(f"Classes with images: {len(names):,} ({'; '.join(names[:3])}{'; ...' * (len(names) > 3)}).")
    if options.dry_run:
        show_plan("encode", pieces.output.settings)
        return

    vae_folder(settings.vae)  # fetched once here, not by every rank
    with pieces.output.claim() as lease:
        if missing := pieces.missing():
            launch(_Encoder(source, source.keys(), settings, pieces, missing, lease).run, min(ranks, len(missing)))
        manifest = pieces.assemble(source.classes)
        if not manifest.count:
            raise UserError(f"No image in {source.location} could be read.")
        pieces.commit(manifest, lease)
    skipped = len(source.entries) - manifest.count
    say(f"{out} holds {manifest.count:,} images" + (f"; its manifest lists {skipped:,} left out." if skipped else "."))


def _output(source: Source, out: Path, settings: EncodeSettings) -> Output:
    described = {
        "location": source.location,
        "images": len(source.entries),
        "file_names": fingerprint([(entry.name, entry.label) for entry in source.entries]),
    }
    recorded = settings.model_dump(mode="json") | {"source": described, "crop": "adm-centre", "scale": LATENT_SCALE}
    return Output(out, "latents", recorded, _MAY_CHANGE)


def _inputs(source: Source, indices: range) -> str:
    """Kept for each shard, so that repairing an image does not void the shards that were finished before it."""
    return fingerprint([source.entries[index].size for index in indices])


def _check_unchanged(source: Source, pieces: Pieces) -> None:
    records = pieces.records()
    for piece in range(len(pieces)):
        record = records.get(shard_name(piece))
        if record and record.inputs != _inputs(source, pieces.indices(piece)):
            raise UserError(
                f"Images in {source.location} have changed since {pieces.folder / record.name} was made from them. "
                "Delete that shard to have it remade, or choose another folder."
            )


@dataclass(frozen=True)
class _Encoder:
    source: Source
    keys: list[str]
    settings: EncodeSettings
    pieces: Pieces
    missing: list[int]
    lease: Lease

    def run(self, rank: Rank) -> None:
        settings, mine = self.settings, rank.share(self.missing)
        indices = [index for piece in mine for index in self.pieces.indices(piece)]
        if not settings.skip_unreadable and (unreadable := self.source.unreadable(indices, show=rank.is_leader)):
            raise _refusal(unreadable)
        mixed = settings.precision == "mixed" and (rank.device.type == "cuda" or has_fast_bf16(rank.device))
        compile = choose_compile(settings.compile)
        vae = VAE(settings.vae, LATENT_SCALE, rank.device, mixed=mixed, compile=compile, batch=settings.batch)
        batch = max(1, vae.batch_for(settings.size) // latents.VIEWS)
        decoded = ahead(self._decode, indices, threads=min(rank.cores, 16), depth=4 * batch + 16)

        with Behind() as writer, rank.progress("Images", len(indices)) as advance:
            for piece in mine:
                examples: list[Example] = []
                skipped: list[str] = []
                for start in self.pieces.indices(piece)[::batch]:
                    group = range(start, min(start + batch, self.pieces.indices(piece).stop))
                    images = dict(zip(group, islice(decoded, len(group)), strict=True))
                    skipped += [self.source.entries[index].name for index, image in images.items() if image is None]
                    examples += self._encode(vae, images)
                    advance(len(group))
                inputs = _inputs(self.source, self.pieces.indices(piece))
                writer.start(partial(self.pieces.write, piece, examples, self.lease, inputs, skipped))

    def _encode(self, vae: VAE, images: dict[int, np.ndarray | None]) -> Iterator[Example]:
        blank = np.zeros((self.settings.size, self.settings.size, 3), np.uint8)  # keeps the compiled batch's shape
        pixels = torch.from_numpy(np.stack([blank if image is None else image for image in images.values()]))
        pixels = pixels.to(vae.device)
        # The mirror image is encoded too: mirroring a latent gives something quite different.
        views = torch.stack([pixels, pixels.flip(2)], dim=1)
        moments = vae.encode(views.flatten(0, 1)).unflatten(0, (-1, latents.VIEWS)).half().cpu().numpy()
        for (index, image), pair in zip(images.items(), moments, strict=True):
            if image is not None:
                yield Example(self.keys[index], self.source.entries[index].label, latents.to_payload(pair))

    def _decode(self, index: int) -> np.ndarray | None:
        try:
            return self.source.pixels(index, self.settings.size)
        except Unreadable as error:
            if not self.settings.skip_unreadable:
                raise _refusal(str(error)) from None
            say(f"Leaving out {error}")
            return None


def _refusal(unreadable: str) -> UserError:
    return UserError(
        f"Cannot read {unreadable}. Replace what is broken, or add --skip-unreadable to leave it out. "
        "Finished shards are kept."
    )
