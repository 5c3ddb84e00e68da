from typing import Literal

from dit.settings import Settings


class FlowSettings(Settings):
    times: Literal["uniform", "logit-normal"] = "uniform"
    """Flow matching: how each example's time is drawn. Logit-normal spends the steps on middling noise."""
    direction_loss: bool = False
    """Flow matching: add 1 - cos(predicted velocity, target), with the cosine taken across channels."""
