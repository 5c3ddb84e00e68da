"""An auxiliary loss with parameters of its own: a linear probe must tell the class from one block's tokens."""

from collections.abc import Callable

from pydantic import NonNegativeFloat, NonNegativeInt
from torch import nn
from torch.nn import functional as F

from dit.batch import Batch
from dit.models.config import DiTConfig
from dit.models.dit import DiT
from dit.objectives.base import AuxiliaryLoss, Terms


class ClassProbe(AuxiliaryLoss, name="probe"):
    class Settings(AuxiliaryLoss.Settings):
        block: NonNegativeInt = 0
        """The block whose output is probed, counted from 0."""
        weight: NonNegativeFloat = 0.1
        """The factor on the probe's cross-entropy."""

    def __init__(self, config: DiTConfig, settings: Settings) -> None:
        super().__init__(config, settings)
        self.linear = nn.Linear(config.width, config.classes)

    def forward(self, objective: Callable[[DiT, Batch], Terms], model: DiT, batch: Batch) -> Terms:
        with model.outputs_of(self.settings.block) as outputs:
            terms = objective(model, batch)
        logits = self.linear(outputs[-1].mean(1)).float()
        # The network is told the class, so only the rows whose label was dropped need it read from the image.
        is_dropped = batch["conditions"] != batch["labels"]
        probe = (is_dropped * F.cross_entropy(logits, batch["labels"], reduction="none")).mean()
        return terms | {"loss": terms["loss"] + self.settings.weight * probe, "probe": probe}
