"""Weights to sample shards, a preview and, on request, ADM's .npz."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

import torch

from dit.execution import Execution, Precision
from dit.kernels.fusion import fusing
from dit.weights import native
from infra.background import BackgroundWorker
from infra.compiled import CompiledCode
from infra.errors import UserError
from infra.launch.jobs import Job, Machines, Plan
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from infra.storage.files import Location, atomic
from infra.storage.lease import Lease
from infra.telemetry.terminal import say
from pipeline.folders.manifests import MANIFEST, FileRecord, verify
from pipeline.folders.output import HOW_COMPUTED, Output, stored_settings
from pipeline.folders.weights import Weights, fetched, identify, prepare_for_sampling
from pipeline.identity.content import file_sha256
from pipeline.identity.differences import inputs
from pipeline.planning.costs import Cost
from pipeline.planning.execution import check_precision, choose_fast_path, choose_precision
from pipeline.results.titles import describe_sampling
from pipeline.self_check.guard import SelfCheck
from pipeline.self_check.inference import InferenceTrial
from pipeline.settings.base import merge
from pipeline.settings.extensions import Extensible
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.site import compiled_folder
from pipeline.shards.format import Example
from pipeline.shards.images import NPZ
from pipeline.shards.pieces import Guard, Pieces, count_receipts
from pipeline.tasks import task_of
from pipeline.tasks.base import Generator

_MAY_CHANGE = ("weights.location", "protocol", "npz", *HOW_COMPUTED)
_HOW_GUIDED = ("guided_channels", "guidance_interval", "guide", "guide_model", "guide_step")


def pin_step(model: Location, out: Location, settings: SampleSettings) -> SampleSettings:
    """Fix which checkpoint is meant. A folder that has samples keeps to their step, however far the run has come."""
    if settings.step or not (available := native.checkpoints(model)):
        return settings
    stored, step = stored_settings(out, "samples", "texts"), max(available)
    if stored and stored["weights"]["step"] in available.keys() - {step}:
        say(f"{out} is for step {stored['weights']['step']:,}. To sample step {step:,}, choose another folder.")
        step = stored["weights"]["step"]
    return settings.model_copy(update={"step": step})


def evaluation_gflops(generator: Generator, cost: Cost, settings: SampleSettings) -> float:
    sampling = cost.sampling_gflops(settings, generator.sampler(settings).calls_per_step)
    return settings.count * (sampling + generator.decoding_gflops())


@dataclass(frozen=True, kw_only=True)
class Sample(Job):
    stage = "sample"

    model: Location
    settings: SampleSettings
    extensions: Extensible = field(default_factory=Extensible)
    foreseen_downloads: list | None = field(default=None, repr=False)
    """These stand in while the weights, which name their decoder, may not exist yet."""

    @property
    def piece_count(self) -> int:
        return -(-self.settings.count // self.settings.shard_size)

    def progress(self) -> int:
        return count_receipts(self.out)

    def downloads(self) -> list:
        return [self.generator.download(self.settings)] if self.foreseen_downloads is None else self.foreseen_downloads

    def finished(self) -> str | None:
        if not (self.out / MANIFEST).is_file():
            return None
        settings, pieces = self._resolve("fp32")
        if pieces.is_complete() and self.generator.exports(settings).keys() <= pieces.records().keys():
            return f"{self.out} is already complete, with {settings.count:,} samples.{pieces.output.code_changes()}"
        return None

    def plan(self, machines: Machines) -> Plan:
        generator, (settings, pieces) = self.generator, self._resolve(choose_precision(None, machines.hardware))
        if departures := ", ".join(generator.departures(self.settings)):
            say(f"These samples will not be labelled {self.settings.protocol}: they differ from it in {departures}.")
        todo = pieces.size_of(pieces.missing())
        pieces.output.check_space(generator.bytes_needed(settings, todo), "sampling")
        config, precision = generator.config, settings.precision or "fp32"
        check_precision(precision, config.width, machines.hardware)
        gflops = evaluation_gflops(generator, Cost.of(config), settings)
        execution = replace(choose_fast_path(settings, machines.hardware, gflops), precision=precision)
        batch = settings.batch or generator.batch(settings, machines.hardware.kind)
        probes = generator.probes(settings, min(batch, len(pieces.indices(0))))
        check = SelfCheck(settings, execution, machines, InferenceTrial(probes, len(pieces), self._weights.extensions))
        how = f"{describe_sampling(pieces.output.settings)}, {settings.precision}"
        work = f"Sampling {todo:,} {generator.noun} from {self._weights.file}: {how}."
        self._weights.say_how_averaged()
        say(work if todo else f"Writing {' and '.join(generator.exports(settings))}.")
        return Plan(pieces.output.settings, partial(self._sample, check, precision, batch))

    def _sample(self, check: SelfCheck, precision: Precision, batch: int, launcher: Launcher) -> None:
        settings, pieces = self._resolve(precision)  # anew, as the decoder may have been downloaded since the plan
        self.generator.warn(settings)
        check.make(
            launcher, pieces, partial(_sample, self._weights, self.generator, settings, batch, pieces), self._finish
        )

    @cached_property
    def _weights(self) -> Weights:
        settings = self.settings
        weights = identify(self.model, settings.step, settings.ema, settings.heads, self.extensions.extensions)
        return weights.with_ema_width(settings.ema_width)

    @cached_property
    def _guide(self) -> Weights | None:
        settings = self.settings
        if (
            settings.guidance == 1
            or settings.guide != "checkpoint"
            or not (settings.guide_model or settings.guide_step)
        ):
            return None
        model = fetched(settings.guide_model or self.model)
        guide = identify(model, settings.guide_step, True, None, self.extensions.extensions)
        if guide.sha256 == self._weights.sha256 and not settings.ema_width:
            raise UserError(f"{guide.file} would guide itself, which does nothing. Give an earlier `guide_step`.")
        if not settings.guide_model and (guide.description.step or 0) > (self._weights.description.step or 0):
            raise UserError(f"{guide.file} is trained longer than the model that it would guide. Give an earlier step.")
        return guide

    @property
    def generator(self) -> Generator:
        description, files = self._weights.description, {"extensions": self._weights.extensions}
        return task_of(description.model).generator(description, self.extensions.model_copy(update=files), self._guide)

    def _resolve(self, default_precision: Precision) -> tuple[SampleSettings, Pieces]:
        """A folder that has samples keeps to their precision, whatever device goes on with it."""
        generator, weights = self.generator, self._weights
        generator.check(self.settings)
        stored = stored_settings(self.out, generator.kind) or {}
        chosen = {
            "precision": self.settings.precision or stored.get("precision", default_precision),
            "protocol": None if generator.departures(self.settings) else self.settings.protocol,
        }
        settings = generator.resolve(self.settings).model_copy(update=chosen)
        source = {"weights": weights.named, "model": weights.description.model.model_dump(mode="json")}
        idle = _HOW_GUIDED if settings.guidance == 1 else ()
        recorded = merge(generator.recorded(settings), source, inputs(average=weights.average_identity))
        output = Output(self.out, generator.kind, recorded, _MAY_CHANGE + idle)
        (pieces := Pieces(output, settings.count, settings.shard_size)).check()
        return settings, pieces

    def _finish(self, pieces: Pieces, lease: Lease) -> None:
        manifest, exports = pieces.assemble(), self.generator.exports(self.settings)
        verify(self.out, manifest.files, manifest.remedy, checksum=True)
        exported = {name: record for name, record in pieces.records().items() if name == NPZ}
        for name, export in exports.items():
            with atomic(self.out / name) as file:
                export(file, self.out, manifest)
                exported[name] = FileRecord.of(name, file)
                self._check_replaceable(exported[name], pieces)
        pieces.commit(manifest.model_copy(update={"files": [*manifest.files, *exported.values()]}), lease)
        say(f"{self.out} holds {self.settings.count:,} samples. Look at {self.out / next(iter(exports))}")

    def _check_replaceable(self, new: FileRecord, pieces: Pieces) -> None:
        """A file of that name is ours if the manifest lists it, or if a killed attempt has already written the same."""
        listed = pieces.manifest().files if (self.out / MANIFEST).is_file() else []
        if (file := self.out / new.name).is_file() and file_sha256(file) not in {
            each.sha256 for each in (new, *listed)
        }:
            raise UserError(f"{file} is not as dit-suite wrote it. Move it away, and run this again.")


@torch.no_grad()
def _sample(
    weights: Weights,
    generator: Generator,
    settings: SampleSettings,
    batch: int,
    pieces: Pieces,
    execution: Execution,
    missing: list[int],
    guard: Guard,
    rank: Rank,
) -> None:
    device, mine, loaded = rank.device, rank.share(missing), weights.load()
    model = prepare_for_sampling(loaded.model, device, execution)
    make = generator.maker(model, generator.create_sampler(settings, loaded.objective.to(device)), settings, device)
    work = (model.config, execution, batch, settings.guidance == 1, settings.guide)
    compiled = CompiledCode(compiled_folder(), work, rank, enabled=execution.compile)
    with (
        BackgroundWorker() as writer,
        rank.progress("Samples", pieces.size_of(mine)) as advance,
        fusing(execution.compile),
    ):
        for piece in mine:
            made: list[Iterable[Example]] = []
            for rows in torch.tensor(pieces.indices(piece)).split(batch):
                made.append(make(rows))
                advance(len(rows))
            compiled.keep()
            writer.start(partial(pieces.write, piece, chain(*made), guard))
