"""The negative variational bound, in nats a token: reconstruction + diffusion + prior."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dit.models.langdit import LangDiT
from dit.models.schedules import MonotoneSchedule, alpha_sigma
from dit.objectives.text import TextBatch, bootstrap
from dit.randomness import RowRandom

MOMENTS = ("reconstruction", "_reconstruction_square", "diffusion", "_diffusion_square")
_MOMENT_DECAY = 0.997
_EVALUATION_SHARE = 8


class Terms(NamedTuple):
    """For each row, in float64."""

    reconstruction: Tensor
    diffusion: Tensor
    prior: Tensor


def row_terms(
    model: LangDiT, tokens: Tensor, t: Tensor, noise: Tensor, chosen: Tensor, every: int, warmup: Tensor | float = 1.0
) -> Terms:
    """Each term as if the row were drawn for it. The `chosen` rows are self-conditioned, and train the network only."""
    schedule, vocabulary = model.schedule, model.vocabulary()
    assert isinstance(schedule, MonotoneSchedule)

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
    return Terms(surprisal.mean(1).double(), diffusion, prior)


@dataclass(frozen=True)
class PlaidLoss:
    global_batch: int
    moments: Tensor
    """Running means of MOMENTS, and last the weight that corrects their bias. It starts as five float64 zeros."""
    shortcut_warmup: int = 5000
    self_conditioning_every: int = 4

    def __call__(self, model: LangDiT, batch: TextBatch) -> dict[str, Tensor]:
        """The mean of each value over all micro-batches is the global batch's."""
        total, training = self.global_batch, model.training
        at_zero = self.reconstruction_rows() if training else max(1, total // _EVALUATION_SHARE)
        every = self.self_conditioning_every if training else 1
        warmup = batch.shortcut_warmup(self.shortcut_warmup) if training else 1.0

        reconstructs = batch.positions < at_zero
        t = ((batch.positions - at_zero + batch.shared_random.uniform("time")) / (total - at_zero)).clamp(min=0)
        noise = batch.random.normal("noise", (batch.tokens.shape[1], model.config.code_width))
        terms = row_terms(model, batch.tokens, t, noise, batch.self_conditioned(every), every, warmup)
        shares = (reconstructs.double() * total / at_zero, (~reconstructs).double() * total / (total - at_zero))
        moments = [(share * term**power).mean() for share, term in zip(shares, terms, strict=False) for power in (1, 2)]
        prior = terms.prior.mean()
        return {"loss": (moments[0] + moments[2] + prior).float(), "prior": prior} | dict(
            zip(MOMENTS, moments, strict=True)
        )

    def reconstruction_rows(self) -> Tensor:
        """Rows go to the two terms in proportion to their standard deviations, which gives the least variance."""
        mean, square = (self.moments[:4] / self.moments[4].clamp(min=1e-30)).view(2, 2).unbind(1)
        deviation = (square - mean**2).clamp(min=0).sqrt()
        return (self.global_batch * deviation[0] / (deviation.sum() + 1e-8)).round().clamp(1, self.global_batch - 1)

    def observe(self, moments: Tensor, applied: Tensor) -> None:
        """Give a step's MOMENTS over the global batch."""
        moved = self.moments.lerp(torch.cat([moments, moments.new_ones(1)]), 1 - _MOMENT_DECAY)
        self.moments.copy_(torch.where(applied, moved, self.moments))


@torch.no_grad()
def negative_log_likelihood(model: LangDiT, tokens: Tensor, random: RowRandom, draws: int) -> Tensor:
    """In nats for each sequence, from one reconstruction and `draws` evenly spread times, all self-conditioned."""
    shape, offset = (tokens.shape[1], model.config.code_width), random.uniform("time")
    everyone = torch.ones_like(offset, dtype=torch.bool)

    def at(t: Tensor, purpose: str) -> Terms:
        return row_terms(model, tokens, t, random.normal(purpose, shape), everyone, 1)

    start = at(torch.zeros_like(offset), "reconstruction")
    diffusion = sum(at((draw + offset) / draws, f"noise {draw}").diffusion for draw in range(draws)) / draws
    return (start.reconstruction + diffusion + start.prior) * tokens.shape[1]
