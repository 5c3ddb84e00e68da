"""The network regresses the velocity, x_0 - eps."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from dit.objectives.guidance import Denoiser, drop_labels
from dit.randomness import RowRandom


@dataclass(frozen=True)
class FlowLoss:
    null_label: int
    label_dropout: float
    logit_normal: bool = False
    """Draw s as the sigmoid of a standard normal, which spends the steps on middling noise."""
    with_direction: bool = False
    """Add 1 - cos(prediction, target), the cosine taken across channels."""

    def __call__(self, model: Denoiser, x0: Tensor, y: Tensor, random: RowRandom) -> dict[str, Tensor]:
        s = random.normal("time", ()).sigmoid() if self.logit_normal else random.uniform("time").float()
        eps, y = random.normal("noise", x0.shape[1:]), drop_labels(y, self.label_dropout, self.null_label, random)
        velocity, target = model(eps.lerp(x0, s.view(-1, 1, 1, 1)), s, y), x0 - eps
        mse = F.mse_loss(velocity, target)
        if not self.with_direction:
            return {"loss": mse, "mse": mse}
        # A new network predicts exactly 0, where the cosine's gradient is 1 / eps. At the default eps that one gradient
        # would fill Adam's second moment, and stall the output layer for thousands of steps.
        direction = 1 - F.cosine_similarity(velocity, target, dim=1, eps=1e-2).mean()
        return {"loss": mse + direction, "mse": mse, "direction": direction}
