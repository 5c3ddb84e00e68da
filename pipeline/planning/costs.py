"""What work will take, in arithmetic and in bytes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

from dit.models.config import ModelConfig
from dit.objectives.teaching.settings import AlignmentSettings
from dit.weights.teachers import teacher_shape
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
    teacher_gflops: float = 0
    projector_gflops: float = 0
    routed_projector_gflops: float = 0

    @classmethod
    def of(cls, config: ModelConfig, settings: TrainSettings | None = None) -> Self:
        routing = settings and settings.routing_at(0, config)

        def count() -> tuple[int, float, float]:
            from dit.models import counting

            return counting.parameters(config), counting.gflops(config, None), counting.gflops(config, routing)

        cost = cls(*counted_once(count, config, routing))
        return cost._with_teacher(config, settings) if settings and settings.teacher else cost

    def _with_teacher(self, config: Any, settings: Any) -> Self:
        routings, alignment = (None, settings.routing_at(0, config)), AlignmentSettings.among(dict(settings))

        def count() -> list[float]:
            from dit.models import counting
            from dit.training import TrainSpec, blank_batch, training_loss

            model = counting.on_meta(TrainSpec(config, dict(alignment)).build)
            loss = partial(training_loss, model, blank_batch(model, 1, 1).to("meta"))
            return [
                counting.gflops_in(partial(loss, routing)) - counting.gflops(config, routing) for routing in routings
            ]

        dense, routed = counted_once(count, config, routings, alignment)
        teacher = teacher_shape(settings.teacher).gflops(config.patches)
        return self._replace(teacher_gflops=teacher, projector_gflops=dense, routed_projector_gflops=routed)

    def step_gflops(self, settings: TrainSettings, step: int) -> float:
        """As the paper counts, the backward pass is twice the forward pass. A teacher has none."""
        is_routed = step < (settings.routing_until or step + 1)
        trained = (
            self.routed_gflops + self.routed_projector_gflops if is_routed else self.gflops + self.projector_gflops
        )
        return settings.global_batch * (3 * trained + self.teacher_gflops)

    def training_gflops(self, settings: TrainSettings, steps: int) -> float:
        early = min(steps, settings.routing_until or steps)
        return early * self.step_gflops(settings, 0) + (steps - early) * self.step_gflops(settings, early)

    def sampling_gflops(self, settings: SampleSettings, calls_per_step: int) -> float:
        """This is for one sample, without decoding it. A guide counts as a second call of the whole network."""
        guided_share = (settings.guidance != 1) * (settings.guidance_interval[1] - settings.guidance_interval[0])
        return self.gflops * settings.steps * (1 + guided_share) * calls_per_step

    def checkpoint_bytes(self, train: TrainSettings) -> int:
        """A checkpoint holds the weights, Adam's two moments and the averages."""
        return (3 + train.averages) * _FLOAT32_BYTES * self.parameters

    def snapshot_bytes(self, train: TrainSettings, step: int) -> int:
        """Sum over the snapshots after `step`."""
        periods = filter(None, (train.snapshot_every or train.checkpoint_every, train.score_every, train.steps))
        steps = {kept for period in periods for kept in range((step // period + 1) * period, train.steps + 1, period)}
        return len(steps) * train.averages * _FLOAT32_BYTES * self.parameters
