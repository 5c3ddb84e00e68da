"""Tokens from a trained LangDiT of either formulation. Each row's noise depends on that row's key alone."""

from torch import Tensor

from dit.models.langdit import LangDiT
from dit.models.schedules import GumbelSchedule
from dit.objectives.langflow import sampler as langflow
from dit.objectives.plaid import sampler as plaid
from dit.randomness import RowRandom


def generate_text(
    model: LangDiT, random: RowRandom, length: int, steps: int, temperature: float, *, ancestral: bool
) -> Tensor:
    """No token is ever drawn from a distribution: the last call's argmax is taken."""
    shape = (length, model.config.code_width)
    z = random.normal("start", shape)
    if isinstance(model.schedule, GumbelSchedule):
        return langflow.sample(model, z, langflow.levels(model.schedule, steps), temperature)[0].argmax()
    noise = (lambda step: random.normal(f"step {step}", shape)) if ancestral else None
    return plaid.sample(model, z, steps, noise, temperature).argmax()
