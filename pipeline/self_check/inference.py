"""Two calls of each network that encoding or sampling runs, against the plain network's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from dit.components import Choice
from dit.execution import Execution
from dit.kernels.fusion import fusing
from dit.models.autoencoder import autoencoder_of
from dit.models.config import DiTConfig
from dit.models.langdit_config import LangDiTConfig
from dit.models.vae import VAE, Pending
from dit.objectives.teaching.class_token import denoiser_of, state_shape
from dit.randomness import RowRandom
from dit.training import TrainSpec
from infra.launch.launcher import Launcher
from infra.launch.rank import Rank
from pipeline.folders.weights import prepare_for_sampling
from pipeline.self_check.blame import trying
from pipeline.self_check.comparison import Reference, fastest
from pipeline.self_check.guard import Trial
from pipeline.self_check.models import trial_model, trial_spec

Network = Callable[..., dict[str, Pending]]


@dataclass(frozen=True)
class Probe(ABC):
    """One network, at the batch that the stage gives it."""

    rows: int

    @property
    def weight(self) -> float:
        """The stage's time for a batch, in calls of this probe."""
        return 1

    @abstractmethod
    def inputs(self, random: RowRandom) -> tuple[Tensor, ...]: ...

    @abstractmethod
    def network(self, execution: Execution, device: torch.device) -> Network: ...


@dataclass(frozen=True)
class InferenceTrial(Trial):
    probes: tuple[Probe, ...]
    pieces: int
    extensions: tuple = ()
    """The files that the probes need, which travel to the ranks in here."""

    @property
    def work(self) -> object:
        return self.probes

    def start(self, launcher: Launcher, on_rank: Callable[[Rank], list[float]]) -> list[list[float]]:
        return launcher.run_independent(on_rank, self.pieces)

    @torch.no_grad()
    def seconds(self, paths: Sequence[Execution], rank: Rank) -> list[float]:
        totals, device = [0.0] * len(paths), rank.device
        for probe in self.probes:
            calls = [probe.inputs(RowRandom.of(torch.arange(probe.rows, device=device), call)) for call in range(2)]
            exact = _outputs(probe.network(Execution(), device), calls)
            rounded = _outputs(probe.network(paths[0].plain(), device), calls)
            reference = Reference(exact, rounded)
            for number, path in enumerate(paths):
                with trying(path, rank):
                    network = probe.network(path, device)
                    reference.check(_outputs(network, calls), "{}")
                    totals[number] += probe.weight * fastest(partial(network, *calls[0]), device, repeats=3)
        return totals


def _outputs(network: Network, calls: list[tuple[Tensor, ...]]) -> dict[str, Tensor]:
    """Both calls are made before either is read, as the stages do it, so that a reused buffer shows."""
    made = {"first": network(*calls[0]), "second": network(*calls[1])}
    return {f"the {call} call's {name}": x.result() for call, outputs in made.items() for name, x in outputs.items()}


@dataclass(frozen=True)
class _VAEProbe(Probe):
    vae: str
    size: int
    choices: dict[str, Choice]

    def _vae(self, execution: Execution, device: torch.device, batch: int | None = None) -> VAE:
        is_reference = execution.is_plain  # uncompiled, a whole batch may not fit
        batch = max(1, self.rows // 8) if is_reference else batch
        return VAE(self.vae, 1.0, device, execution, batch=batch, keeps_nan=not is_reference, choices=self.choices)


class Encoder(_VAEProbe):
    def inputs(self, random: RowRandom) -> tuple[Tensor, ...]:
        smooth = F.interpolate(random.uniform("colours", (3, 8, 8)).float(), self.size, mode="bilinear")
        return ((255 * smooth).to(torch.uint8).permute(0, 2, 3, 1).contiguous(),)

    def network(self, execution: Execution, device: torch.device) -> Network:
        vae = self._vae(execution, device, self.rows)
        return lambda pixels: {"latent": vae.encode(pixels)}


class Decoder(_VAEProbe):
    def inputs(self, random: RowRandom) -> tuple[Tensor, ...]:
        autoencoder = autoencoder_of(self.vae, self.choices)
        return (random.normal("latents", (autoencoder.channels, *[self.size // autoencoder.stride] * 2)),)

    def network(self, execution: Execution, device: torch.device) -> Network:
        vae = self._vae(execution, device)

        def decode(latents: Tensor) -> dict[str, Pending]:
            pixels = vae.decode(latents)
            return {"decoded image": Pending(lambda: pixels.result() - 127.5)}  # grey itself is no part of the picture

        return decode


@dataclass(frozen=True)
class _ModelProbe(Probe):
    config: Any
    steps: int = field(repr=False)

    @property
    def weight(self) -> float:
        return self.steps * self.config.depth / trial_spec(TrainSpec(self.config)).config.depth

    def network(self, execution: Execution, device: torch.device) -> Network:
        model = prepare_for_sampling(trial_model(TrainSpec(self.config)), device, execution)

        @fusing(execution.compile)
        def call(*inputs: Tensor) -> dict[str, Pending]:
            noise = RowRandom.of(torch.arange(len(inputs[0]), device=device)).normal("check", inputs[0].shape[1:])
            return {name: Pending(x.cpu) for name, x in (self._call(model, *inputs) | {"noise": noise}).items()}

        return call

    @abstractmethod
    def _call(self, model: Any, *inputs: Tensor) -> dict[str, Tensor]: ...


class ImageDenoiser(_ModelProbe):
    config: DiTConfig

    def inputs(self, random: RowRandom) -> tuple[Tensor, ...]:
        t = random.uniform("time").float()
        return random.normal("x", state_shape(self.config)), t, random.integers("label", self.config.classes + 1)

    def _call(self, model: Any, *inputs: Tensor) -> dict[str, Tensor]:
        return {"output of the model": denoiser_of(model)(*inputs)}


@dataclass(frozen=True)
class TextDenoiser(_ModelProbe):
    config: LangDiTConfig
    length: int
    temperature: float

    def inputs(self, random: RowRandom) -> tuple[Tensor, ...]:
        z, self_cond = (random.normal(name, (self.length, self.config.code_width)) for name in ("z", "self_cond"))
        return z, 3 + 3 * random.uniform("level"), self_cond

    def _call(self, model: Any, *inputs: Tensor) -> dict[str, Tensor]:
        logits = model.denoise(*inputs, model.vocabulary())
        features = logits.features[..., : self.config.width]
        return {"output of the blocks": features, "estimate of the codes": logits.estimate(self.temperature)}
