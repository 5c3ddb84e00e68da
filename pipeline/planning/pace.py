"""A model of a training step's time: its arithmetic, the host's floor under that, and the traffic between nodes."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from dit.models.config import ModelConfig
from pipeline.planning.costs import Cost
from pipeline.settings.training import TrainSettings

ASSUMED_GPU, ASSUMED_TFLOPS, GPUS_IN_A_NODE = "H100 80 GB", 250, 8
SHARE_OF_MATMUL_RATE = 0.4
"""Training is assumed to reach this share of a GPU's rate on large matmuls."""
_HOST_SECONDS, _HOST_SECONDS_A_BLOCK = 3e-3, 3e-4
"""What the host is assumed to take to launch one forward and backward pass, however small the batch."""
_BYTES_A_PARAMETER = 4
"""The gradient goes to its owner and the new weight comes back, both in bf16."""
_UNHIDDEN = 0.4
"""Of traffic and arithmetic, this share of the shorter does not overlap with the longer, as measured on gloo."""
_LEAST_GAIN = 1.4


class Step(NamedTuple):
    seconds: float
    limit: str
    """What takes the longest."""


@dataclass(frozen=True)
class Pace:
    flop: float
    """The mean arithmetic of a step, over all ranks."""
    parameters: int
    depth: int
    global_batch: int

    @classmethod
    def of(cls, config: ModelConfig, settings: TrainSettings) -> Self:
        cost = Cost.of(config, settings)
        flop = 2e9 * cost.training_gflops(settings, settings.steps) / settings.steps
        return cls(flop, cost.parameters, config.depth, settings.global_batch)

    def step(self, ranks: int, tflops: float, accumulation: int = 1, link: float | None = None) -> Step:
        """`link` is an all-reduce's bus bandwidth in bytes a second. Within one node, traffic is taken to be hidden."""
        host = accumulation * (_HOST_SECONDS + _HOST_SECONDS_A_BLOCK * self.depth)
        work = max(Step(self.flop / ranks / (1e12 * tflops), "arithmetic"), Step(host, "host"))
        traffic = Step(_BYTES_A_PARAMETER * self.parameters * (1 - 1 / ranks) / link if link else 0, "network")
        shorter, longer = sorted((work, traffic))
        return longer._replace(seconds=longer.seconds + _UNHIDDEN * shorter.seconds)

    def keeps_busy(self, ranks: int, tflops: float) -> bool:
        """Whether each rank's arithmetic takes at least twice as long as the host's floor."""
        return self.step(2 * ranks, tflops).limit == "arithmetic"

    def paying_nodes(self, ranks_per_node: int, tflops: float, link: float) -> dict[int, float]:
        """Double the nodes until that no longer pays. Return each count's speed over one node's."""
        alone, nodes, speeds = self.step(ranks_per_node, tflops).seconds, 2, {1: 1.0}
        while self.global_batch % (ranks := nodes * ranks_per_node) == 0:
            speeds[nodes] = alone / self.step(ranks, tflops, link=link).seconds
            if speeds[nodes] < _LEAST_GAIN * speeds[nodes // 2]:
                break
            nodes *= 2
        return speeds


def best_node_count(speeds: dict[int, float]) -> int:
    return max(nodes for nodes, speed in speeds.items() if nodes == 1 or speed >= _LEAST_GAIN * speeds[nodes // 2])
