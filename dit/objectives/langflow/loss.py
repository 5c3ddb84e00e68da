"""Cross-entropy trains the network. The schedule is fitted to that loss, and neither steers the other's gradient."""

from dataclasses import dataclass

from torch import Tensor

from dit.models.langdit import LangDiT
from dit.models.schedules import GumbelSchedule, alpha_sigma
from dit.objectives.text import TextBatch, bootstrap


@dataclass(frozen=True)
class LangFlowLoss:
    global_batch: int
    shortcut_warmup: int = 5000
    self_conditioning_every: int = 4

    def __call__(self, model: LangDiT, batch: TextBatch) -> dict[str, Tensor]:
        """In eval mode every row is self-conditioned, and the shortcut is whole."""
        schedule, vocabulary = model.schedule, model.vocabulary()
        assert isinstance(schedule, GumbelSchedule)
        every = self.self_conditioning_every if model.training else 1
        warmup = batch.shortcut_warmup(self.shortcut_warmup) if model.training else 1.0

        gamma = schedule.level((batch.positions + batch.shared_random.uniform("level")) / self.global_batch)
        alpha, sigma = alpha_sigma(gamma.float())
        codes = model.codes(batch.tokens)
        z = alpha * codes + sigma * batch.random.normal("noise", codes.shape[1:])
        self_cond = bootstrap(model, z, gamma, vocabulary, warmup, batch.self_conditioned(every), every)
        cross_entropy, surprisal = model.denoise(z, gamma, self_cond, vocabulary, warmup).cross_entropy(batch.tokens)
        misfit = (surprisal.mean(1) - schedule.expected_loss(gamma)).square().mean().float()
        return {"loss": cross_entropy + misfit, "cross_entropy": cross_entropy, "schedule_misfit": misfit}
