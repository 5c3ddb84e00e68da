"""All that differs between sampling images and sampling text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from dit.weights.native import Description
from infra.storage.files import Location
from pipeline.folders.manifests import Kind
from pipeline.self_check.inference import Probe
from pipeline.settings import protocols
from pipeline.settings.sampling import SampleSettings
from pipeline.shards.format import Example, ShardManifest

Export = Callable[[Path, Location, ShardManifest], None]
Maker = Callable[[Tensor], Iterable[Example]]
"""From the numbers of a batch of samples. Work that needs no device is left to whoever iterates."""


@dataclass(frozen=True)
class Medium(ABC):
    kind: ClassVar[Kind]
    noun: ClassVar[str]
    description: Description

    @abstractmethod
    def resolve(self, settings: SampleSettings) -> SampleSettings:
        """Refuse what this model cannot do, and fill in the defaults that depend on it."""

    def departures(self, settings: SampleSettings) -> list[str]:
        """From the protocol that the settings name."""
        return protocols.departures(settings)

    def warn(self, settings: SampleSettings) -> None:  # noqa: B027
        """Of resolved settings that are obeyed, but are probably a mistake."""

    @abstractmethod
    def recorded(self, settings: SampleSettings) -> dict[str, Any]: ...

    @abstractmethod
    def bytes_needed(self, settings: SampleSettings, count: int) -> int: ...

    @abstractmethod
    def exports(self, settings: SampleSettings) -> dict[str, Export]:
        """The first is the preview."""

    @abstractmethod
    def download(self, settings: SampleSettings) -> tuple[Callable[[Any], object], str]: ...

    @abstractmethod
    def batch(self, settings: SampleSettings, device_type: str) -> int: ...

    @abstractmethod
    def probes(self, settings: SampleSettings, batch: int) -> tuple[Probe, ...]:
        """The networks that a batch goes through, for the self-check."""

    @abstractmethod
    def maker(self, model: Any, settings: SampleSettings, device: torch.device) -> Maker: ...
