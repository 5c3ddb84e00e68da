"""What guidance pushes away from: the null class, SPRINT without its middle blocks, or a weaker checkpoint."""

from typing import Any

import torch

from dit.models.dit import DiT
from dit.objectives.guidance import Guidance, without_middle
from dit.objectives.teaching.class_token import denoiser_of, state_shape
from dit.weights.native import Description
from infra.errors import UserError
from pipeline.folders.weights import Weights, prepare_for_sampling
from pipeline.settings.sampling import SampleSettings


def check_guide(settings: SampleSettings, description: Description, guide: Weights | None) -> None:
    config: Any = description.model
    if settings.guide == "path-drop" and not (config.sprint and config.path_drop):
        raise UserError("`guide: path-drop` needs a model that was trained with `sprint` and a `path_drop`.")
    if settings.guide == "checkpoint" and not (settings.guide_model or settings.guide_step):
        raise UserError("`guide: checkpoint` needs `guide_step` for an earlier step of this run, or `guide_model`.")
    if guide:
        theirs = _what_it_predicts(guide.description) if guide.description.model.task == "images" else {}
        for name, ours in _what_it_predicts(description).items():
            if name not in theirs or (None not in (ours, theirs[name]) and ours != theirs[name]):
                raise UserError(f"{guide.file} cannot guide this model, as they differ in their {name}.")


def _what_it_predicts(description: Description) -> dict[str, object]:
    """None stands for what weights from elsewhere do not record."""
    config: Any = description.model
    return {
        "objective": config.objective,
        "latents' shape or class token": (config.latent_shape, state_shape(config)),
        "autoencoder": description.latents.encoder,
        "latents' normalisation": (description.latents.scale, description.latents.shift),
        "number of classes": config.classes,
        "classes": description.latents.class_names,
    }


def guidance_of(settings: SampleSettings, model: DiT, guide: Weights | None, device: torch.device) -> Guidance:
    config, weak = model.config, None
    if guide:
        weak = denoiser_of(prepare_for_sampling(guide.load().model, device, model.execution))
    elif settings.guide == "path-drop":
        weak = without_middle(denoiser_of(model), config.classes)
    channels = state_shape(config)[0] if config.class_token else settings.guided_channels
    return Guidance(settings.guidance, channels, config.classes, settings.guidance_interval, weak)
