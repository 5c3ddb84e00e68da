"""Images to latent shards."""

from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch

from dit.models.vae import VAE, Pending, images_at_once, vae_folder
from dit.weights.native import LATENT_SCALE
from infra.background import Behind, ahead, one_behind
from infra.compiled import CompiledCode
from infra.errors import UserError
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.rank import Rank
from infra.storage.files import Location
from infra.storage.lease import Lease
from infra.telemetry.terminal import say
from pipeline.choices import TunedPath, choose_path
from pipeline.costs import latent_bytes
from pipeline.folders import HOW_COMPUTED, Output
from pipeline.manifests import fingerprint
from pipeline.self_check.guard import SelfCheck
from pipeline.self_check.inference import Encoder, InferenceTrial
from pipeline.settings.images import EncodeSettings
from pipeline.settings.site import compiled_folder
from pipeline.shards import latents
from pipeline.shards.format import Example, shard_name
from pipeline.shards.pieces import Guard, Pieces, count_receipts
from pipeline.sources.opening import open_source
from pipeline.sources.pixels import Unreadable
from pipeline.sources.source import Source

_MAY_CHANGE = ("source.location", "split", "labels", "skip_unreadable", *HOW_COMPUTED)
_S3_REQUESTS_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class Encode(Job):
    stage = "encode"

    source: Source = field(repr=False)
    settings: EncodeSettings
    recorded: dict[str, Any]

    @classmethod
    def of(cls, location: Location, out: Location, settings: EncodeSettings) -> Self:
        source = open_source(location, settings.split, settings.labels)
        described = {
            "location": source.location,
            "images": len(source.entries),
            "file_names": fingerprint([(entry.name, entry.label) for entry in source.entries]),
        }
        recorded = settings.model_dump(mode="json") | {"source": described, "crop": "adm-centre", "scale": LATENT_SCALE}
        return cls(out=out, source=source, settings=settings, recorded=recorded)

    @property
    def piece_count(self) -> int:
        return len(self._pieces)

    def progress(self) -> int:
        return count_receipts(self.out)

    def downloads(self) -> list:
        return [(vae_folder, self.settings.vae)]

    def finished(self) -> str | None:
        if not self._pieces.is_complete():
            return None
        self._check()
        return f"{self.out} is already complete, with {self._pieces.manifest().count:,} images."

    def plan(self, machines: Machines) -> Plan:
        source, settings, pieces = self.source, self.settings, self._pieces
        self._check()
        todo = pieces.size_of(pieces.missing())
        needed = todo * latent_bytes(settings.size)
        pieces.output.check_space(needed, "encoding")
        hardware = machines.hardware
        mixed = settings.precision == "mixed" and (hardware.kind == "cuda" or hardware.has_fast_bf16)
        batch = max(1, (settings.batch or images_at_once(settings.size, hardware.kind)) // latents.VIEWS)
        encoder = _Encoder(source, settings, pieces, mixed, batch)
        probe = Encoder(latents.VIEWS * min(batch, len(pieces.indices(0))), settings.vae, settings.size)
        trial = InferenceTrial((probe,), "bf16" if mixed else "fp32", len(pieces))
        check = SelfCheck(settings, choose_path(settings, hardware), machines, trial)
        names = [source.classes[label] for label in sorted({entry.label for entry in source.entries})]
        say(
            f"Encoding {todo:,} images at {settings.size} px from {source.location} into {self.out} "
            f"({needed / 1e6:,.0f} MB).\n"
            f"Classes with images: {len(names):,} ({'; '.join(names[:3])}{'; ...' * (len(names) > 3)})."
        )
        return Plan(self.recorded, lambda launcher: check.make(launcher, pieces, encoder.run, self._finish))

    @property
    def _pieces(self) -> Pieces:
        output = Output(self.out, "latents", self.recorded, _MAY_CHANGE)
        return Pieces(output, len(self.source.entries), self.settings.shard_size)

    def _check(self) -> None:
        self._pieces.output.check()
        _check_unchanged(self.source, self._pieces)

    def _finish(self, pieces: Pieces, lease: Lease) -> None:
        manifest = pieces.assemble(self.source.classes)
        if not manifest.count:
            raise UserError(f"No image in {self.source.location} could be read.")
        pieces.commit(manifest, lease)
        skipped = len(self.source.entries) - manifest.count
        left_out = f"; its manifest lists {skipped:,} left out" if skipped else ""
        say(f"{self.out} holds {manifest.count:,} images{left_out}.")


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
    settings: EncodeSettings
    pieces: Pieces
    mixed: bool
    batch: int

    def run(self, path: TunedPath, missing: list[int], guard: Guard, rank: Rank) -> None:
        settings, mine, keys = self.settings, rank.share(missing), self.source.keys()
        indices = [index for piece in mine for index in self.pieces.indices(piece)]
        if not settings.skip_unreadable and (unreadable := self.source.unreadable(indices, show=rank.is_leader)):
            raise _refusal(unreadable)
        tuning, batch = path.tuning(), self.batch
        vae = VAE(settings.vae, LATENT_SCALE, rank.device, mixed=self.mixed, tuning=tuning, batch=settings.batch)
        threads = _S3_REQUESTS_AT_ONCE if self.source.is_remote else min(rank.cores, 16)
        decoded = ahead(self._decode, indices, threads=threads, depth=4 * batch + 16)

        work = (settings.size, batch, self.mixed, tuning)
        compiled = CompiledCode(compiled_folder(), work, rank, enabled=tuning.compile)
        with Behind() as writer, rank.progress("Images", len(indices)) as advance:
            for piece in mine:
                own, examples, skipped = self.pieces.indices(piece), [], []
                groups = (own[start : start + batch] for start in range(0, len(own), batch))
                started = (self._start(vae, group, list(islice(decoded, len(group)))) for group in groups)
                for group, images, moments in one_behind(started):  # so that the device always has a batch
                    pairs = moments.result().unflatten(0, (-1, latents.VIEWS)).half().numpy()
                    for index, image, pair in zip(group, images, pairs, strict=True):
                        if image is None:
                            skipped.append(self.source.entries[index].name)
                        else:
                            examples.append(
                                Example(keys[index], self.source.entries[index].label, latents.to_payload(pair))
                            )
                    advance(len(group))
                compiled.keep()
                writer.start(partial(self.pieces.write, piece, examples, guard, _inputs(self.source, own), skipped))

    def _start(self, vae: VAE, group: range, images: list[np.ndarray | None]) -> tuple[range, list, Pending]:
        blank = np.zeros((self.settings.size, self.settings.size, 3), np.uint8)  # keeps the compiled batch's shape
        pixels = torch.from_numpy(np.stack([blank if image is None else image for image in images])).to(vae.device)
        # The mirror image is encoded too: mirroring a latent gives something quite different.
        return group, images, vae.encode(torch.stack([pixels, pixels.flip(2)], dim=1).flatten(0, 1))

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
