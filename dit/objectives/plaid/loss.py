"""The negative variational bound, in nats a token: reconstruction + diffusion + prior."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dit.batch import Batch
from dit.errors import ComponentError
from dit.models.langdit import LangDiT, PlaidDiT
from dit.models.schedules import alpha_sigma
from dit.objectives.base import GroupOptions, Terms
from dit.objectives.text import TextObjective, bootstrap
from dit.objectives.text_settings import PlaidSettings
from dit.randomness import RowRandom

MOMENTS = ("reconstruction", "_reconstruction_square", "diffusion", "_diffusion_square")
_MOMENT_DECAY = 0.997
_EVALUATION_SHARE = 8
_CODE_WIDTH, _RATE_FACTOR = 16, 1e-2 / 3e-4
_LANGFLOW_ONLY = ("detach_shortcut", "calibrate_shortcut")


class RowTerms(NamedTuple):
    """Each has a float64 value for every row."""

    reconstruction: Tensor
    diffusion: Tensor
    prior: Tensor


def row_terms(
    model: LangDiT, tokens: Tensor, t: Tensor, noise: Tensor, chosen: Tensor, every: int, warmup: Tensor | float = 1.0
) -> RowTerms:
    """Compute each term as if the row were drawn for it. Self-conditioned rows, `chosen`, train only the network."""
    schedule, vocabulary = model.schedule, model.vocabulary()

    def spared(x: Tensor) -> Tensor:
        return torch.where(chosen.view(-1, *[1] * (x.ndim - 1)), x.detach(), x)

    shape = schedule.shape(t)
    gamma, derivative = map(spared, schedule.stretch(*shape))
    alpha, sigma = (x.float() for x in alpha_sigma(gamma))
    codes = spared(model.codes(tokens))
    z = alpha * codes + sigma * noise
    self_cond = bootstrap(model, z, gamma, vocabulary, warmup, chosen, every)
    logits = model.denoise(z, gamma, self_cond, vocabulary, warmup).sparing_codebook(chosen)
    surprisal, estimate = logits.surprisal_and_estimate(tokens)
    diffusion = 0.5 * derivative * (-gamma).exp() * (estimate - codes).square().sum(2).mean(1)

    # The bound's mean does not depend on the shape G, so G descends diffusion^2, and with it the variance.
    factor = 2 * diffusion.detach() * (t > 0)
    for part in filter(lambda part: part.requires_grad, shape):
        part.register_hook(lambda gradient: gradient * factor)

    variance, m = spared(schedule.high.double().sigmoid().expand(len(t))), codes.shape[-1]
    prior = 0.5 * ((1 - variance) * model.config.radius**2 + m * (variance - 1 - variance.log()))
    return RowTerms(surprisal.mean(1).double(), diffusion, prior)


class Plaid(TextObjective, name="plaid"):
    Settings, network, likelihood_steps = PlaidSettings, PlaidDiT.name, 32
    moments: Tensor
    """Running means of MOMENTS, and last the weight that corrects their bias."""

    def __init__(self, config: Any, settings: Any = None) -> None:
        super().__init__(config, settings)
        self.register_buffer("moments", torch.zeros(len(MOMENTS) + 1, dtype=torch.float64))

    def forward(self, model: LangDiT, batch: Batch) -> Terms:
        """The mean of each value over all micro-batches is the global batch's."""
        total, tokens = batch.global_batch, batch["tokens"]
        if total < 2:
            raise ComponentError("Plaid needs a global batch of at least 2: one row for each of its two terms.")
        at_zero = self.reconstruction_rows(total) if self.training else max(1, total // _EVALUATION_SHARE)
        reconstructs = batch["positions"] < at_zero
        t = ((batch["positions"] - at_zero + batch.shared_random.uniform("time")) / (total - at_zero)).clamp(min=0)
        noise = batch.random.normal("noise", (tokens.shape[1], model.config.code_width))
        terms = row_terms(model, tokens, t, noise, *self.self_conditioned(batch), self.shortcut_share(batch))
        shares = (reconstructs.double() * total / at_zero, (~reconstructs).double() * total / (total - at_zero))
        moments = [(share * term**power).mean() for share, term in zip(shares, terms, strict=False) for power in (1, 2)]
        prior, named = terms.prior.mean(), dict(zip(MOMENTS, moments, strict=True))
        return {"loss": (moments[0] + moments[2] + prior).float(), "prior": prior} | named

    def reconstruction_rows(self, global_batch: int) -> Tensor:
        """Rows go to the two terms in proportion to their standard deviations, which gives the least variance."""
        mean, square = (self.moments[:4] / self.moments[4].clamp(min=1e-30)).view(2, 2).unbind(1)
        deviation = (square - mean**2).clamp(min=0).sqrt()
        return (global_batch * deviation[0] / (deviation.sum() + 1e-8)).round().clamp(1, global_batch - 1)

    def update_state(self, means: Terms) -> None:
        observed = torch.stack([*(means[name] for name in MOMENTS), self.moments.new_ones(())])
        self.moments.copy_(torch.where(means["applied"], self.moments.lerp(observed, 1 - _MOMENT_DECAY), self.moments))

    def parameter_groups(self, model: LangDiT) -> dict[nn.Parameter, GroupOptions]:
        factor, schedule = self.settings.schedule_rate_factor or _RATE_FACTOR, model.schedule
        groups = {weight: GroupOptions(lr_factor=factor) for weight in (*schedule.parameters(), model.embedding)}
        for endpoint in (schedule.low, schedule.high):
            groups[endpoint]["weight_decay"] = self.settings.endpoint_decay
        return groups

    @classmethod
    def complete_config(cls, values: dict[str, Any], settings: Any) -> dict[str, Any]:
        if any(getattr(settings, switch) for switch in _LANGFLOW_ONLY):
            raise ComponentError(f"{' and '.join(_LANGFLOW_ONLY)} do not transfer to Plaid.")
        return {"code_width": _CODE_WIDTH} | values | {"radius": 1.0} | dict.fromkeys(_LANGFLOW_ONLY, False)

    @torch.no_grad()
    def negative_log_likelihood(self, model: Any, tokens: Tensor, random: RowRandom, steps: int, mode: Any) -> Tensor:
        """It takes one reconstruction and `steps` evenly spread times, all self-conditioned."""
        shape, offset = (tokens.shape[1], model.config.code_width), random.uniform("time")
        everyone = torch.ones_like(offset, dtype=torch.bool)

        def at(t: Tensor, purpose: str) -> RowTerms:
            return row_terms(model, tokens, t, random.normal(purpose, shape), everyone, 1)

        start = at(torch.zeros_like(offset), "reconstruction")
        diffusion = sum(at((draw + offset) / steps, f"noise {draw}").diffusion for draw in range(steps)) / steps
        return (start.reconstruction + diffusion + start.prior) * tokens.shape[1]
