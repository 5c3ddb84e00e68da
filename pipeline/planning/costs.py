"""What work will take, in arithmetic and in bytes."""

from collections.abc import Callable
from typing import NamedTuple, Self

from dit.models.config import ModelConfig
from pipeline.identity.code import current_code
from pipeline.identity.content import fingerprint, remembered
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.training import TrainSettings

_FLOAT32_BYTES = 4


def counted_once[Counts](count: Callable[[], Counts], *model: object) -> Counts:
    """Counting on `meta` imports PyTorch's compiler, which takes seconds, so the results are kept in the cache."""
    return remembered(fingerprint(repr(model), current_code().sources), count)


class Cost(NamedTuple):
    """A run records its network's, so that a report needs neither torch nor the run's extensions."""

    parameters: int
    gflops: float
    """10^9 multiply-adds in one example's forward pass."""
    routed_gflops: float

    @classmethod
    def of(cls, config: ModelConfig, settings: TrainSettings | None = None) -> Self:
        routing = settings and settings.routing_at(0, config)

        def count() -> tuple[int, float, float]:
            from dit.models import counting

            return counting.parameters(config), counting.gflops(config, None), counting.gflops(config, routing)

        return cls(*counted_once(count, config, routing))

    def step_gflops(self, settings: TrainSettings, step: int) -> float:
        """As the paper counts, the backward pass is twice the forward pass."""
        is_routed = step < (settings.routing_until or step + 1)
        return 3 * settings.global_batch * (self.routed_gflops if is_routed else self.gflops)

    def training_gflops(self, settings: TrainSettings, steps: int) -> float:
        early = min(steps, settings.routing_until or steps)
        return early * self.step_gflops(settings, 0) + (steps - early) * self.step_gflops(settings, early)

    def sampling_gflops(self, settings: SampleSettings, calls_per_step: int) -> float:
        """This is for one sample, without decoding it. Guidance doubles a call."""
        guided_share = (settings.guidance != 1) * (settings.guidance_interval[1] - settings.guidance_interval[0])
        return self.gflops * settings.steps * (1 + guided_share) * calls_per_step

    @property
    def checkpoint_bytes(self) -> int:
        """A checkpoint holds the weights, their EMA and Adam's two moments."""
        return 4 * _FLOAT32_BYTES * self.parameters

    def snapshot_bytes(self, train: TrainSettings, step: int) -> int:
        """Sum over the snapshots after `step`."""
        periods = filter(None, (train.snapshot_every or train.checkpoint_every, train.score_every, train.steps))
        steps = {kept for period in periods for kept in range((step // period + 1) * period, train.steps + 1, period)}
        return len(steps) * _FLOAT32_BYTES * self.parameters
