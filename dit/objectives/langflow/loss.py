"""Cross-entropy trains the network. The schedule is fitted to that loss, and neither steers the other's gradient."""

from typing import Any

from torch import Tensor, nn

from dit.batch import Batch
from dit.errors import ComponentError
from dit.kernels.fusion import fused
from dit.models.langdit import LangDiT, LangFlowDiT
from dit.models.schedules import GumbelSchedule, alpha_sigma
from dit.objectives.base import GroupOptions, Terms
from dit.objectives.langflow.likelihood import negative_log_likelihood
from dit.objectives.text import TextObjective, bootstrap
from dit.objectives.text_settings import LangFlowSettings


@fused
def _noised(codes: Tensor, noise: Tensor, gamma: Tensor) -> Tensor:
    alpha, sigma = alpha_sigma(gamma.float())
    return alpha * codes + sigma * noise


@fused
def _misfit(schedule: GumbelSchedule, surprisal: Tensor, gamma: Tensor) -> Tensor:
    return (surprisal.mean(1) - schedule.expected_loss(gamma)).square().mean().float()


class LangFlow(TextObjective, name="langflow"):
    Settings, network, validation_term = LangFlowSettings, LangFlowDiT.name, "cross_entropy"
    likelihood_steps, likelihood_has_modes = 128, True
    negative_log_likelihood = staticmethod(negative_log_likelihood)

    def forward(self, model: LangDiT, batch: Batch) -> Terms:
        schedule, vocabulary, warmup = model.schedule, model.vocabulary(), self.shortcut_share(batch)
        gamma = schedule.level((batch["positions"] + batch.shared_random.uniform("level")) / batch.global_batch)
        codes = model.codes(batch["tokens"])
        z = _noised(codes, batch.random.normal("noise", codes.shape[1:]), gamma)
        self_cond = bootstrap(model, z, gamma, vocabulary, warmup, *self.self_conditioned(batch))
        cross_entropy, surprisal = model.denoise(z, gamma, self_cond, vocabulary, warmup).cross_entropy(batch["tokens"])
        misfit = _misfit(schedule, surprisal, gamma)
        return {"loss": cross_entropy + misfit, "cross_entropy": cross_entropy, "schedule_misfit": misfit}

    def init_weights(self, model: LangDiT) -> None:
        if self.settings.gumbel_start:
            model.schedule = GumbelSchedule(*self.settings.gumbel_start)

    def parameter_groups(self, model: LangDiT) -> dict[nn.Parameter, GroupOptions]:
        factor = self.settings.schedule_rate_factor or 1
        groups = {weight: GroupOptions(lr_factor=factor) for weight in model.schedule.parameters()}
        groups[model.schedule.scale]["minimum"] = self.settings.least_gumbel_scale
        return groups

    @classmethod
    def complete_config(cls, values: dict[str, Any], settings: Any) -> dict[str, Any]:
        if values.get("code_width", settings.width) != settings.width:
            raise ComponentError(
                "LangFlow diffuses vectors of the model's own width, so `code_width` must be left out."
            )
        return values | {"code_width": settings.width, "radius": settings.radius_scale * settings.width**0.5}
