"""The network regresses the velocity, x_0 - eps."""

from torch import Tensor
from torch.nn import functional as F

from dit.batch import Batch
from dit.kernels.fusion import fused
from dit.objectives.base import Objective, Terms
from dit.objectives.flow.settings import FlowSettings
from dit.objectives.flow.time_shift import shifted
from dit.objectives.guidance import Denoiser


class Flow(Objective, name="flow"):
    Settings = FlowSettings

    def forward(self, model: Denoiser, batch: Batch) -> Terms:
        x0, random = batch["latents"], batch.random
        s = random.uniform("time").float() if self.settings.times == "uniform" else random.normal("time", ()).sigmoid()
        s, eps = shifted(s, self.config.time_shift), random.normal("noise", x0.shape[1:])
        return self._terms(model(eps.lerp(x0, s.view(-1, 1, 1, 1)), s, batch["conditions"]), x0 - eps)

    @fused
    def _terms(self, velocity: Tensor, target: Tensor) -> Terms:
        mse = F.mse_loss(velocity, target)
        if not self.settings.direction_loss:
            return {"loss": mse, "mse": mse}
        # A new network predicts exactly 0, where the cosine's gradient is 1 / eps. At the default eps that one gradient
        # would fill Adam's second moment, and stall the output layer for thousands of steps.
        direction = 1 - F.cosine_similarity(velocity, target, dim=1, eps=1e-2).mean()
        return {"loss": mse + direction, "mse": mse, "direction": direction}
