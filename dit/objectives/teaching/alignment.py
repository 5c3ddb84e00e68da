"""REPA: the noisy image's tokens should predict the teacher's of the clean one."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.batch import Batch
from dit.errors import ComponentError
from dit.kernels.fusion import fused
from dit.models.config import DiTConfig
from dit.models.dit import DiT
from dit.objectives.base import AuxiliaryLoss, Terms
from dit.objectives.teaching.settings import AlignmentSettings


class Alignment(AuxiliaryLoss):
    """The term is the mean of -cos(P(h), target) over the tokens and the depths, which share one projector P."""

    Settings = AlignmentSettings

    def __init__(self, config: DiTConfig, settings: AlignmentSettings) -> None:
        super().__init__(config, settings)
        self.depths = settings.alignment_depths or (min(8, max(1, config.depth // 3)),)
        if max(self.depths) > config.depth:
            raise ComponentError(f"`alignment_depths` has {max(self.depths)}, but there are {config.depth} blocks.")
        hidden = settings.projector_width
        layers = [nn.Linear(config.width, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, config.teacher_width)]
        for layer in layers:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.projector = nn.Sequential(layers[0], nn.SiLU(), layers[1], nn.SiLU(), layers[2])

    def forward(self, objective: Callable[[DiT, Batch], Terms], model: DiT, batch: Batch) -> Terms:
        with ExitStack() as hooks:
            outputs = [hooks.enter_context(model.outputs_of(depth - 1)) for depth in self.depths]
            terms = objective(model, batch)
        features, kept = batch["features"], batch.tensors.get("kept")
        alignment = -torch.stack([self._cosine(calls[-1], features, kept) for calls in outputs]).mean()
        return terms | {"loss": terms["loss"] + self.settings.alignment_weight * alignment, "alignment": alignment}

    @fused
    def _cosine(self, h: Tensor, features: Tensor, kept: Tensor | None) -> Tensor:
        targets = features if self.config.class_token else features[:, 1:]
        if kept is not None and h.shape[1] < self.config.tokens:  # This block saw only the tokens that were kept.
            targets = targets.take_along_dim(kept[..., None], dim=1)
        patches = h[:, : targets.shape[1]]  # In-context conditions come last, and have no target.
        return F.cosine_similarity(self.projector(patches).float(), targets, dim=2).mean()
