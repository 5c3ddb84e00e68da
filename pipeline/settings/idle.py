"""Settings that do nothing in a given recipe. Whoever gives one believes that it has an effect."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from dit.models.langdit_config import switches_of

if TYPE_CHECKING:
    from pipeline.settings.recipe import Recipe


class Idle(NamedTuple):
    names: tuple[str, ...]
    """Of settings, or of whole sections."""
    reason: str
    switches: tuple[str, ...] = ()
    """The settings that decide. A later layer that turns one off need not also undo what depended on it."""
    is_looped_over: bool = False
    """Nor need the same layer, as in a script that tries one value of the switch after another."""


def idle_by_kind(recipe: Recipe) -> list[Idle]:
    if recipe.is_text:
        return [
            Idle(("reference", "encode", "fid", "train.label_dropout"), "is for images, and this recipe is for text")
        ]
    names = ("tokenize", "genppl", "train.validate_every", "train.validation_batches")
    return [Idle(names, "is for text, and this recipe is for images")]


def idle_by_switches(recipe: Recipe) -> list[Idle]:
    train, langdit, formulation = recipe.train, recipe.langdit, ("langdit.formulation",)
    is_calibrated = langdit.calibrate_shortcut
    if is_calibrated is None:
        is_calibrated = switches_of(langdit.preset, langdit.formulation)["calibrate_shortcut"]
    langflows = ("langdit.radius_scale", "langdit.gumbel_start", "langdit.least_gumbel_scale")
    calibration = ("langdit.calibrate_shortcut", *formulation)
    guidance = ("sample.guidance_interval", "sample.guided_channels")
    routing = ("train.routing_blocks", "train.routing_until")
    rules = [
        (not train.decay_steps, Idle(("train.final_learning_rate",), "needs `decay_steps`", ("train.decay_steps",))),
        (not train.routing_share, Idle(routing, "needs a `routing_share`", ("train.routing_share",))),
        (recipe.sample.guidance == 1, Idle(guidance, "needs a `guidance` other than 1", ("sample.guidance",), True)),
        (recipe.genppl.counting != "mdlm", Idle(("genppl.length",), "needs `counting: mdlm`", ("genppl.counting",))),
        (langdit.formulation == "plaid", Idle(langflows, "is for LangFlow's formulation", formulation)),
        (langdit.formulation != "plaid", Idle(("langdit.endpoint_decay",), "is for Plaid's formulation", formulation)),
        (not is_calibrated, Idle(("langdit.calibration_width",), "needs `calibrate_shortcut`", calibration)),
    ]
    return [idle for applies, idle in rules if applies]


def idle_in_a_run(recipe: Recipe) -> list[str]:
    """By the names that a run records. It may have been begun with one, and must still resume without."""
    names = [name for idle in idle_by_kind(recipe) + idle_by_switches(recipe) for name in idle.names]
    return [name.replace("langdit.", section) for name in names for section in ("objective.", "model.")]
