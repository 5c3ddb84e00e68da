"""REG: the teacher's class token c flows from noise together with the image."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dit.batch import Batch
from dit.models.config import DiTConfig
from dit.models.dit import DiT
from dit.objectives.base import AuxiliaryLoss, Terms
from dit.objectives.guidance import Denoiser
from dit.objectives.teaching.settings import ClassTokenSettings


class ClassTokenLoss(AuxiliaryLoss):
    """The network gets c_s = (1 - s) eps + s c at the image's own time s, and regresses c - eps."""

    Settings = ClassTokenSettings

    def forward(self, objective: Callable[[DiT, Batch], Terms], model: DiT, batch: Batch) -> Terms:
        c, velocities = batch["features"][:, 0], []
        eps = batch.random.normal("class token", c.shape[1:])

        # With these two hooks, the objective sees a network of the image alone.
        def add_token(module: nn.Module, inputs: tuple, options: dict) -> tuple[tuple, dict]:
            return inputs, options | {"class_token": eps.lerp(c, inputs[1][:, None])}

        def take_token(module: nn.Module, inputs: tuple, outputs: tuple[Tensor, Tensor]) -> Tensor:
            velocities.append(outputs[1])
            return outputs[0]

        with model.register_forward_pre_hook(add_token, with_kwargs=True), model.register_forward_hook(take_token):
            terms = objective(model, batch)
        error = F.mse_loss(velocities[-1], c - eps)
        return terms | {"loss": terms["loss"] + self.settings.class_token_weight * error, "class_token": error}


def state_shape(config: DiTConfig) -> tuple[int, int, int]:
    """What a sampler integrates. With a class token, that is one vector: the latents, then the token."""
    if not config.class_token:
        return config.latent_shape
    return (math.prod(config.latent_shape) + config.teacher_width, 1, 1)


def latents_in(state: Tensor, config: DiTConfig) -> Tensor:
    return state.flatten(1)[:, : math.prod(config.latent_shape)].unflatten(1, config.latent_shape)


def denoiser_of(model: DiT) -> Denoiser:
    """Return the network as a function of that state, so that samplers and guidance need not know of the token."""

    def denoise(state: Tensor, s: Tensor, y: Tensor, **options: Any) -> Tensor:
        token = state.flatten(1)[:, -model.config.teacher_width :]
        image, token = model(latents_in(state, model.config), s, y, class_token=token, **options)
        return torch.cat([image.flatten(1), token], dim=1).view_as(state)

    return denoise if model.config.class_token else model
