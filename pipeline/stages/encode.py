"""Images to latent shards."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from pydantic_core import to_jsonable_python

from dit.components import Choice
from dit.execution import Execution
from dit.models.autoencoder import Autoencoder, autoencoder_of
from dit.models.vae import VAE, Pending, images_at_once
from dit.weights.latent_spaces import LatentSpace, vae_folder
from infra.background import BackgroundWorker, one_behind, prefetch
from infra.compiled import CompiledCode
from infra.errors import UserError
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.files import Location
from infra.storage.lease import Lease
from infra.telemetry.terminal import say
from pipeline.folders.output import HOW_COMPUTED, Output, check_outside, stored_settings
from pipeline.identity import format_1
from pipeline.identity.content import fingerprint, remember
from pipeline.identity.differences import inputs
from pipeline.identity.networks import PAPERS_ENCODER, absolute_name, known_vae
from pipeline.planning.execution import choose_fast_path
from pipeline.self_check.guard import SelfCheck
from pipeline.self_check.inference import Encoder, InferenceTrial
from pipeline.settings.extensions import Extensible
from pipeline.settings.images import EncodeSettings
from pipeline.settings.site import compiled_folder
from pipeline.shards import latents
from pipeline.shards.format import Example, to_npy
from pipeline.shards.pieces import Guard, Pieces, count_receipts
from pipeline.sources.opening import open_source
from pipeline.sources.pixels import Unreadable
from pipeline.sources.source import Source, content_of, digest

_MAY_CHANGE = (
    "source.location",
    "split",
    "labels",
    "label_column",
    "class_folders",
    "unlabelled",
    "skip_unreadable",
    "vae_as_typed",
    "encoder",
    *HOW_COMPUTED,
)
_S3_REQUESTS_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class Encode(Job):
    stage = "encode"

    source: Source = field(repr=False)
    settings: EncodeSettings
    recorded: dict[str, Any]
    extensions: Extensible = field(default_factory=Extensible)

    @classmethod
    def of(cls, location: Location, out: Location, settings: EncodeSettings, given: Extensible = Extensible()) -> Self:
        check_outside(out, location)
        source = open_source(location, settings.split, settings.labelling())
        described = {
            "location": source.location,
            "images": len(source.entries),
            "file_names": fingerprint([(entry.name, entry.label) for entry in source.entries]),
            "class_names": fingerprint(source.classes),
        }
        typed, choices = settings.vae, given.choices(settings.vae)
        settings = settings.model_copy(update={"vae": typed if choices else absolute_name(typed)})
        own = {"source": described, "crop": "adm-centre", "upright": source.upright}
        recorded = settings.model_dump(mode="json") | own | {"vae_as_typed": None if typed == settings.vae else typed}
        if not choices:
            return cls(out=out, source=source, settings=settings, recorded=recorded)
        autoencoder, identity = autoencoder_of(typed, choices), choices[typed].identity
        recorded |= _space(autoencoder, settings)
        recorded |= {"encoder": identity, "components": {typed: choices[typed].model_dump()}} | inputs(vae=identity)
        extensions = Extensible(extensions=given.extensions, components=given.components)
        return cls(out=out, source=source, settings=settings, recorded=recorded, extensions=extensions)

    @property
    def _choices(self) -> dict[str, Choice]:
        return self.extensions.choices(self.settings.vae)

    @property
    def piece_count(self) -> int:
        return -(-len(self.source.entries) // self.settings.shard_size)

    def progress(self) -> int:
        return count_receipts(self.out)

    def downloads(self) -> list:
        return [] if self._choices else [(vae_folder, self.settings.vae)]

    def finished(self) -> str | None:
        if not (pieces := self._pieces()).is_complete():
            return None
        self._check(pieces)
        return f"{self.out} is already complete, with {pieces.manifest().count:,} images.{pieces.output.code_changes()}"

    def plan(self, machines: Machines) -> Plan:
        source, settings, pieces = self.source, self.settings, self._pieces()
        self._check(pieces)
        todo = pieces.size_of(pieces.missing())
        autoencoder = autoencoder_of(settings.vae, self._choices)
        needed = todo * latents.example_bytes(
            settings.size, autoencoder.channels, autoencoder.stride, crops=settings.crops
        )
        pieces.output.check_space(needed, "encoding")
        hardware = machines.hardware
        mixed = settings.precision == "mixed" and (hardware.kind == "cuda" or hardware.has_fast_bf16)
        batch = max(1, (settings.batch or images_at_once(settings.size, hardware.kind)) // latents.VIEWS)
        probe = Encoder(latents.VIEWS * min(batch, len(pieces.indices(0))), settings.vae, settings.size, self._choices)
        trial = InferenceTrial((probe,), len(pieces), self.extensions.extensions)
        execution = replace(choose_fast_path(settings, hardware), precision="bf16" if mixed else "fp32")
        check = SelfCheck(settings, execution, machines, trial)
        names = [source.classes[label] for label in sorted({entry.label for entry in source.entries})]
        say(
            f"Encoding {todo:,} images at {settings.size} px from {source.location} into {self.out} "
            f"({needed / 1e6:,.0f} MB).\n"
            f"Classes with images: {len(names):,} ({'; '.join(names[:3])}{'; ...' * (len(names) > 3)})."
        )
        return Plan(pieces.output.settings, partial(self._encode, check, batch))

    def _encode(self, check: SelfCheck, batch: int, launcher: Launcher) -> None:
        pieces = self._pieces()  # anew, as the VAE may have been downloaded since the plan
        source = replace(self.source, upright=pieces.output.settings["upright"])
        check.make(launcher, pieces, _Encoder(source, self.settings, self.extensions, pieces, batch).run, self._finish)

    def _pieces(self) -> Pieces:
        vae, kept = known_vae(self.settings.vae), format_1.kept_by_latents(stored_settings(self.out, "latents"))
        known = _space(vae.space, self.settings) | {"encoder": vae.encoder} | inputs(vae=vae.identity) if vae else {}
        output = Output(self.out, "latents", known | self.recorded | kept, _MAY_CHANGE)
        return Pieces(output, len(self.source.entries), self.settings.shard_size)

    def _check(self, pieces: Pieces) -> None:
        """Check shard by shard, so that repairing an image does not void the shards that were finished before it."""
        source = self.source
        pieces.check()
        records = pieces.records()
        for piece in range(len(pieces)):
            record = records.get(pieces.name(piece))
            if record and not record.content and record.inputs != _sizes(source, pieces.indices(piece)):
                raise pieces.outdated(piece, source.location)
        pieces.check_content(
            source.location,
            stamp=lambda piece: source.stamp(pieces.indices(piece)),
            content=lambda piece: source.read_content(pieces.indices(piece)),
        )

    def _finish(self, pieces: Pieces, lease: Lease) -> None:
        manifest = pieces.assemble(self.source.classes)
        if not manifest.count:
            raise UserError(f"No image in {self.source.location} could be read.")
        pieces.commit(manifest, lease)
        skipped = len(self.source.entries) - manifest.count
        left_out = f"; its manifest lists {skipped:,} left out" if skipped else ""
        if manifest.settings["encoder"] != PAPERS_ENCODER:
            size = latents.root_mean_square(self.out, manifest)
            advice = "" if 2 / 3 < size < 3 / 2 else " Warning: it should be near 1. Check the autoencoder's config."
            say(f"The normalised latents have a root mean square of {size:.2f}.{advice}")
        say(f"{self.out} holds {manifest.count:,} images{left_out}.")


def _space(space: Autoencoder | LatentSpace, settings: EncodeSettings) -> dict[str, Any]:
    if settings.size % space.stride:
        raise UserError(f"The size, {settings.size}, must be a multiple of {settings.vae}'s stride, {space.stride}.")
    return {name: to_jsonable_python(getattr(space, name)) for name in LatentSpace._fields}


def _sizes(source: Source, indices: range) -> str:
    return format_1.sizes_fingerprint(source.entries[index].size for index in indices)


@dataclass(frozen=True)
class _Encoder:
    source: Source
    settings: EncodeSettings
    extensions: Extensible
    pieces: Pieces
    batch: int
    _digests: dict[int, bytes] = field(default_factory=dict)

    def run(self, execution: Execution, missing: list[int], guard: Guard, rank: Rank) -> None:
        settings, mine, keys = self.settings, rank.share(missing), self.source.keys()
        indices = [index for piece in mine for index in self.pieces.indices(piece)]
        if not settings.skip_unreadable and (unreadable := self.source.unreadable(indices, show=rank.is_leader)):
            raise _refusal(unreadable)
        scale, shift = (self.pieces.output.settings[name] for name in ("scale", "shift"))
        batch, choices = self.batch, self.extensions.choices(settings.vae)
        vae = VAE(settings.vae, scale, rank.device, execution, shift=shift, batch=settings.batch, choices=choices)
        threads = _S3_REQUESTS_AT_ONCE if self.source.is_remote else min(rank.cores, 16)
        decoded = prefetch(self._decode, indices, threads=threads, depth=4 * batch + 16)

        work = (settings.vae, settings.size, batch, execution)
        compiled = CompiledCode(compiled_folder(), work, rank, enabled=execution.compile)
        with BackgroundWorker() as writer, rank.progress("Images", len(indices)) as advance:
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
                            label, crop = self.source.entries[index].label, to_npy(image) if settings.crops else None
                            examples.append(Example(keys[index], label, latents.to_payload(pair), crop=crop))
                    advance(len(group))
                compiled.keep()
                writer.start(partial(self.pieces.write, piece, examples, guard, partial(self._made_from, own, skipped)))

    def _made_from(self, indices: range, skipped: list[str]) -> dict[str, Any]:
        stamp, content = self.source.stamp(indices), content_of(map(self._digests.pop, indices))
        remember(stamp, content)  # for a score against these images
        return {"content": content, "stamp": stamp, "inputs": _sizes(self.source, indices), "skipped": skipped}

    def _start(self, vae: VAE, group: range, images: list[np.ndarray | None]) -> tuple[range, list, Pending]:
        blank = np.zeros((self.settings.size, self.settings.size, 3), np.uint8)  # keeps the compiled batch's shape
        pixels = torch.from_numpy(np.stack([blank if image is None else image for image in images])).to(vae.device)
        # The mirror image is encoded too: mirroring a latent gives something quite different.
        return group, images, vae.encode(torch.stack([pixels, pixels.flip(2)], dim=1).flatten(0, 1))

    def _decode(self, index: int) -> np.ndarray | None:
        self._digests[index] = digest(b"")
        try:
            self._digests[index] = digest(content := self.source.read(index))
            return self.source.pixels(index, self.settings.size, content)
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
