"""The settings of the two text objectives. In a recipe they are among the `langdit` ones."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dit.settings import Settings


class TextObjectiveSettings(Settings):
    shortcut_warmup: NonNegativeInt = 5000
    """The shortcut fades in over these steps."""
    self_conditioning_every: PositiveInt = 4
    """One row in this many is self-conditioned."""
    schedule_rate_factor: PositiveFloat | None = None
    """The schedule's learning rate, and Plaid's codebook's, over the network's. Default: 1, and for Plaid 100/3."""


class LangFlowSettings(TextObjectiveSettings):
    radius_scale: PositiveFloat = 0.1
    """LangFlow: codes have this norm times sqrt(width). Plaid's have norm 1."""
    gumbel_start: tuple[float, PositiveFloat, PositiveFloat] | None = None
    """LangFlow: the schedule's first mu, beta and A. Default: the released values, moved with the radius."""
    least_gumbel_scale: PositiveFloat = 0.05
    """LangFlow: beta is held above this."""


class PlaidSettings(TextObjectiveSettings):
    endpoint_decay: NonNegativeFloat = 0.1
    """Plaid: weight decay on the two ends of the schedule."""
