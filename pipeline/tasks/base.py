"""What the stages ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from dit.batch import Batch
from dit.components import create
from dit.execution import Execution
from dit.objectives.base import Sampler, find_sampler
from dit.training import TrainSpec
from dit.weights.native import Description
from infra.background import prefetch
from infra.errors import UserError
from infra.launch.jobs import Job
from infra.launch.rank import Rank
from infra.storage.files import Location
from pipeline.folders.manifests import MANIFEST, Kind
from pipeline.folders.weights import Weights
from pipeline.self_check.inference import Probe
from pipeline.settings import protocols
from pipeline.settings.extensions import Extensible
from pipeline.settings.recipe import Recipe
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.site import Site
from pipeline.shards.format import Example, ShardManifest
from pipeline.shards.reader import ShardReader

Export = Callable[[Path, Location, ShardManifest], None]
Download = tuple[Callable[[Any], object], str]
Maker = Callable[[Tensor], Iterable[Example]]
"""It takes the numbers of a batch of samples. Work that needs no device is left to whoever iterates."""


@dataclass(frozen=True)
class Dataset(ABC):
    """The shards of a run. What a step trains on depends only on the seed, the step and the position in the batch."""

    unit: ClassVar[str]
    """What throughput counts."""
    folder: Location
    shards: ShardManifest
    config: Any
    recipe: Recipe

    @property
    def units_per_example(self) -> int:
        return 1

    @abstractmethod
    def summary(self) -> str: ...

    @abstractmethod
    def recorded(self) -> dict[str, Any]:
        """Return its part of the run's settings."""

    @abstractmethod
    def describe(self) -> Description: ...

    @abstractmethod
    def open(self, rank: Rank) -> tuple[ShardReader, Callable[[int], Batch]]:
        """Return a reader, and a function that any thread may call to read this rank's share of a step."""

    @contextmanager
    def batches(self, rank: Rank, steps: range, scratch: Path | None = None, spared: int = 0) -> Iterator[Iterator]:
        """Read some steps ahead of need. The threads make no CUDA call, which would break a graph's capture."""

        def to_device(x: Tensor) -> Tensor:
            return x if rank.device.type == "cpu" else x.pin_memory().to(rank.device, non_blocking=True)

        reader, read = self.open(rank)
        with reader.staged_in(scratch, spared) if scratch else nullcontext():
            yield (self._draw(batch.map(to_device)) for batch in prefetch(read, steps, threads=4, depth=8))

    def _draw(self, batch: Batch) -> Batch:
        """On the device, turn what the shards store into what the objective takes."""
        return batch

    def teacher(self, rank: Rank, execution: Execution) -> Callable[[Batch], Batch]:
        """Return a function that adds a frozen network's features to a batch, if the run has a teacher."""
        return lambda batch: batch

    def validation(self, rank: Rank) -> list[Batch]:
        return []


@dataclass(frozen=True)
class Generator(ABC):
    """It turns a trained model's samples into the examples of a shard."""

    kind: ClassVar[Kind]
    noun: ClassVar[str]
    defaults: ClassVar[dict[str, Any]] = {}
    foreign: ClassVar[tuple[str, tuple[str, ...]]]
    """The other task's name, and its settings."""
    description: Description
    extensions: Extensible
    guide: Weights | None = None
    """The weaker checkpoint that sampling pushes away from."""

    @property
    def config(self) -> Any:
        return self.description.model

    def sampler(self, settings: SampleSettings) -> type[Sampler]:
        return find_sampler(self.config, settings.sampler, self.extensions.extensions)

    def create_sampler(self, settings: SampleSettings, objective: Any) -> Sampler:
        return create(self.sampler(settings), self._choices(settings), objective)

    def check(self, settings: SampleSettings) -> None:
        """Refuse what this model cannot do."""
        task, names = self.foreign
        if settings.protocol and settings.protocol.startswith("langdit-") == (task == "text"):
            raise UserError(f"The protocol {settings.protocol} is for models of {task}, and this is not one.")
        for name in names:
            if getattr(settings, name) != SampleSettings.model_fields[name].default:
                raise UserError(f"`{name}` is for models of {task}, and this is not one. Leave it out.")
        if (most := (sampler := self.sampler(settings)).max_steps) and settings.steps > most:
            raise UserError(f"`steps` is {settings.steps:,}, but the {sampler.name} sampler has only {most:,}.")

    @abstractmethod
    def resolve(self, settings: SampleSettings) -> SampleSettings:
        """Fill in the defaults that depend on the model."""

    def departures(self, settings: SampleSettings) -> list[str]:
        """Name the settings that differ from the protocol's."""
        is_replaced = settings.protocol and not self.sampler(settings).__module__.startswith("dit.")
        return list(
            dict.fromkeys(protocols.departures(settings) + ["sampler"] * bool(is_replaced and settings.sampler))
        )

    def warn(self, settings: SampleSettings) -> None:  # noqa: B027
        """Warn of settings that are obeyed, but are probably a mistake."""

    def recorded(self, settings: SampleSettings) -> dict[str, Any]:
        sampler, choices = self.sampler(settings), self._choices(settings)
        own = {name: choice.model_dump() for name, choice in choices.items()}
        return {"sampler": sampler.name, "calls_per_step": sampler.calls_per_step, "components": own}

    def _choices(self, settings: SampleSettings) -> dict:
        sampler, given = self.sampler(settings), self.extensions
        file = next((file for file in given.extensions if sampler in file.components()), None)
        return {sampler.name: given.choice(sampler, file)} if file else {}

    def decoding_gflops(self) -> float:
        return 0

    @abstractmethod
    def bytes_needed(self, settings: SampleSettings, count: int) -> int: ...

    @abstractmethod
    def exports(self, settings: SampleSettings) -> dict[str, Export]:
        """The first is the preview."""

    @abstractmethod
    def download(self, settings: SampleSettings) -> Download: ...

    @abstractmethod
    def batch(self, settings: SampleSettings, device_type: str) -> int: ...

    @abstractmethod
    def probes(self, settings: SampleSettings, batch: int) -> tuple[Probe, ...]:
        """Return the networks that a batch goes through, for the self-check."""

    @abstractmethod
    def maker(self, model: Any, sampler: Sampler, settings: SampleSettings, device: torch.device) -> Maker: ...


class Task(ABC):
    shards_kind: ClassVar[Kind]
    site_source: ClassVar[str]
    """The key of the site file that names its usual data set."""
    score_section: ClassVar[str]
    generator: ClassVar[type[Generator]]

    def shards_in(self, folder: Location) -> ShardManifest | None:
        return ShardManifest.read(folder, self.shards_kind) if (folder / MANIFEST).is_file() else None

    def train_spec(self, recipe: Recipe, config: Any) -> TrainSpec:
        losses = recipe.train.auxiliary_losses
        if missing := [name for name in losses if name not in recipe.added()]:
            raise UserError(f"There is no auxiliary loss `{missing[0]}`. Name the file that adds it in `extensions`.")
        return TrainSpec(config, dict(recipe.train) | dict(recipe.langdit), recipe.choices(*losses), recipe.extensions)

    def foreseen_generator(self, recipe: Recipe, config: Any, labels: Collection[int] | None = None) -> Generator:
        """Return the generator of a model that is still to be trained."""
        return self.generator(Description(model=config, kind="ema"), recipe)

    def preparation_cost(self, recipe: Recipe) -> tuple[float, float]:
        """Estimate the Gflops and bytes of making the shards, where that needs no look at the source."""
        return 0, 0

    @abstractmethod
    def default_shards(self, recipe: Recipe, site: Site, source: Location | None) -> Location:
        """Return where the shards of `source` go when no folder is named. None means the site's data set."""

    @abstractmethod
    def prepare(self, recipe: Recipe, source: Location, data: Location) -> tuple[Job, Any, set[int] | None]:
        """Return the job that makes the shards, the config that they will give, and the labels that have examples."""

    @abstractmethod
    def likely_config(self, recipe: Recipe, data: Location) -> Any:
        """Before the shards exist it is a guess, which only orders and estimates the work."""

    @abstractmethod
    def layer_of(self, config: Any) -> dict[str, Any]:
        """Return the settings that make a recipe one for evaluating this trained model."""

    @abstractmethod
    def dataset(self, recipe: Recipe, data: Location) -> Dataset: ...

    @abstractmethod
    def decoder(self, recipe: Recipe, data: Location, *, trains: bool) -> Download | None:
        """Return what sampling will need. Shards that someone else made do not bring it along."""

    @abstractmethod
    def score(self, recipe: Recipe, data: Location, site: Site, source: Location | None, **job: Any) -> Job: ...

    @abstractmethod
    def downloads(self, recipe: Recipe) -> dict[str, Callable[[], object]]: ...
