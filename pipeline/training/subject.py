"""All that differs between training on images and on text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from dit.models.config import DiTConfig
from dit.models.langdit_config import LangDiTConfig
from dit.weights.native import Description
from infra.engine.optimizer import ParameterGroup
from infra.launch.rank import Rank
from infra.storage.files import Location
from pipeline.settings.training import TrainSettings
from pipeline.shards.format import ShardManifest
from pipeline.shards.reader import ShardReader

Loss = Callable[[Any, Any], dict[str, Tensor]]


@dataclass(frozen=True)
class Course:
    """A subject as one rank takes it. A batch is this rank's share of a step, and has `split(rows)`."""

    reader: ShardReader
    batches: Callable[[range], Iterator[Any]]
    blank: Callable[[int], Any]
    """A batch of so many rows with a finite loss."""
    loss: Loss
    """Names that start with an underscore are not logged."""
    apart: Mapping[str, ParameterGroup] = field(default_factory=dict)
    state: Mapping[str, Tensor] = field(default_factory=dict)
    """What the objective remembers. It is the same on every rank, and goes into checkpoints."""
    observe: Callable[[dict[str, Tensor]], None] = lambda numbers: None
    """A collective, called with each step's numbers."""
    validation: list[Any] = field(default_factory=list)
    validated_term: str = "loss"
    later_losses: Mapping[int, Loss] = field(default_factory=dict)
    """By the step from which each replaces `loss`. Its blocks may see other shapes."""

    def loss_at(self, step: int) -> Loss:
        begun = [start for start in self.later_losses if start <= step]
        return self.later_losses[max(begun)] if begun else self.loss


@dataclass(frozen=True)
class Subject(ABC):
    data: Location
    shards: ShardManifest
    config: DiTConfig | LangDiTConfig

    @property
    @abstractmethod
    def unit(self) -> tuple[str, int]:
        """What throughput counts, and how many an example has."""

    @property
    @abstractmethod
    def summary(self) -> str:
        """Of the data."""

    @abstractmethod
    def recorded(self) -> dict[str, Any]:
        """For the run's settings."""

    @abstractmethod
    def describe(self, settings: TrainSettings) -> Description: ...

    @abstractmethod
    def open(self, settings: TrainSettings, rank: Rank) -> Course: ...

    def prepare(self, model: Any, *, fresh: bool) -> None:  # noqa: B027
        """Called before the engine takes the model."""
