"""What the text objectives share: the shortcut's warm-up, self-conditioning and a bound on the likelihood."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from dit.batch import Batch
from dit.models.langdit import LangDiT
from dit.models.logits import Vocabulary
from dit.objectives.base import Objective
from dit.objectives.text_settings import TextObjectiveSettings
from dit.randomness import RowRandom


class TextObjective(Objective):
    task, Settings = "text", TextObjectiveSettings
    likelihood_steps: ClassVar[int]
    likelihood_has_modes: ClassVar[bool] = False

    @classmethod
    def complete_config(cls, values: dict[str, Any], settings: Any) -> dict[str, Any]:
        """Add the codes' width and radius to a config's values, and refuse what does not suit this objective."""
        raise NotImplementedError

    def negative_log_likelihood(self, model: Any, tokens: Tensor, random: RowRandom, steps: int, mode: Any) -> Tensor:
        """Return a bound in nats for each sequence."""
        raise NotImplementedError

    def shortcut_share(self, batch: Batch) -> Tensor | float:
        steps = self.settings.shortcut_warmup
        return ((batch["steps"][0] + (steps == 0)) / max(1, steps)).clamp(max=1) if self.training else 1.0

    def self_conditioned(self, batch: Batch) -> tuple[Tensor, int]:
        """Choose one row in `every`, or in eval mode all. Unlike a coin for each row, that bounds their number."""
        every = self.settings.self_conditioning_every if self.training else 1
        return (batch["positions"] + batch.shared_random.integers("self-conditioning", every)) % every == 0, every


@torch.no_grad()
def bootstrap(
    model: LangDiT, z: Tensor, gamma: Tensor, vocabulary: Vocabulary, warmup: Tensor | float, chosen: Tensor, every: int
) -> Tensor:
    """Return u: the model's own first guess on the chosen rows, and zero on the others.

    The call always takes the same number of rows, or CUDA graphs would break and ZeRO-3 would deadlock.
    """
    rows = chosen.int().argsort(descending=True, stable=True)[: -(-len(z) // every)]
    logits = model.denoise(z[rows], gamma[rows], None, vocabulary, warmup)
    guess = logits.gated_estimate() if model.training and model.config.gate_self_conditioning else logits.estimate()
    return torch.zeros_like(z).index_copy_(0, rows, guess * chosen[rows].view(-1, 1, 1))
