"""Settings that do nothing in a given recipe. Whoever gives one believes that it has an effect."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from dit.components import built_in, find, inherited_settings
from dit.models.langdit_config import switches_of

if TYPE_CHECKING:
    from pipeline.settings.recipe import Recipe


class Idle(NamedTuple):
    names: tuple[str, ...]
    """Each names a setting or a whole section."""
    reason: str
    switches: tuple[str, ...] = ()
    """The settings that decide. A later layer that turns one off need not also undo what depended on it."""
    is_looped_over: bool = False
    """Whether one layer may hold both, as in a script that tries one value of the switch after another."""


_ONLY_FOR = {
    "images": ("reference", "encode", "fid", "train.label_dropout", "train.routing_share", "train.teacher"),
    "text": ("tokenize", "genppl", "train.validate_every", "train.validation_batches"),
}


def idle_by_kind(recipe: Recipe) -> list[Idle]:
    others = {task: names for task, names in _ONLY_FOR.items() if task != recipe.task}
    return [Idle(names, f"is for {task}, and this recipe is for {recipe.task}") for task, names in others.items()]


def idle_by_components(recipe: Recipe) -> list[Idle]:
    """Each of our objectives owns some keys of a shared section, and each extension's component a whole section."""
    from dit.objectives.base import Objective

    choices = recipe.model_components()
    name = {"images": recipe.model.objective, "text": recipe.langdit.formulation}[recipe.task]
    own = inherited_settings(find(Objective, name, choices))
    switches: tuple[str, ...] = ("model.objective", "langdit.formulation")
    rules = [
        Idle((f"train.{key}", f"langdit.{key}"), f"is for the objective `{other.name}`", switches)
        for other in built_in(Objective)
        for key in other.Settings.model_fields.keys() - own
    ]
    ours = [objective.name for objective in built_in(Objective)]
    used = {*choices, *recipe.train.auxiliary_losses, recipe.sample.sampler}
    switches += ("train.auxiliary_losses", "sample.sampler", "encode.vae")
    switches += tuple(f"{section}.{key}" for section in ("model", "langdit") for key in ("network", "block"))
    for name, (component, _) in recipe.added().items():
        # Only the sampler of an extension's objective can be the default.
        may_be_default = component.kind == "sampler" and getattr(component, "for_objective", None) not in ours
        if name not in used and not (may_be_default and recipe.sample.sampler is None):
            rules.append(Idle((f"components.{name}",), f"is for a {component.kind} that is not chosen", switches))
    return rules


def idle_by_switches(recipe: Recipe) -> list[Idle]:
    train, langdit, formulation = recipe.train, recipe.langdit, ("langdit.formulation",)
    is_calibrated = langdit.calibrate_shortcut
    if is_calibrated is None:
        is_calibrated = switches_of(langdit.preset)["calibrate_shortcut"] and langdit.formulation != "plaid"
    calibration = ("langdit.calibrate_shortcut", *formulation)
    guidance = ("sample.guidance_interval", "sample.guided_channels", "sample.guide")
    routing = ("train.routing_blocks", "train.routing_until")
    model, sample, sprint, teacher = recipe.model, recipe.sample, ("model.sprint",), ("train.teacher",)
    alignment = ("train.alignment_depths", "train.projector_width")
    guide = ("sample.guide_model", "sample.guide_step")
    rules = [
        (not model.sprint, Idle(("model.dense_blocks", "model.path_drop"), "needs `sprint`", sprint)),
        (model.sprint, Idle(("train.routing_blocks",), "is not for `sprint`, which has `dense_blocks`", sprint)),
        (not train.teacher, Idle((*alignment, "train.alignment_weight"), "needs a `teacher`", teacher)),
        (not train.alignment_weight, Idle(alignment, "needs an `alignment_weight`", ("train.alignment_weight",))),
        (not model.class_token, Idle(("train.class_token_weight",), "needs `class_token`", ("model.class_token",))),
        (sample.guide != "checkpoint", Idle(guide, "needs `guide: checkpoint`", ("sample.guide",))),
        (sample.guide != "null-class", Idle(guidance[1:2], "is for `guide: null-class`", ("sample.guide",))),
        (not train.decay_steps, Idle(("train.final_learning_rate",), "needs `decay_steps`", ("train.decay_steps",))),
        (not train.routing_share, Idle(routing, "needs a `routing_share`", ("train.routing_share",))),
        (recipe.sample.guidance == 1, Idle(guidance, "needs a `guidance` other than 1", ("sample.guidance",), True)),
        (recipe.genppl.counting != "mdlm", Idle(("genppl.length",), "needs `counting: mdlm`", ("genppl.counting",))),
        (not is_calibrated, Idle(("langdit.calibration_width",), "needs `calibrate_shortcut`", calibration)),
    ]
    return [idle for applies, idle in rules if applies]


def idle_in_a_run(recipe: Recipe) -> list[str]:
    """Name them as a run records them. It may have been begun with one, and must still resume without it."""
    rules = idle_by_kind(recipe) + idle_by_switches(recipe) + idle_by_components(recipe)
    names = [name for idle in rules for name in idle.names]
    return [name.replace("langdit.", section) for name in names for section in ("objective.", "model.")]
