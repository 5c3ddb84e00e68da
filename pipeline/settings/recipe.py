"""A recipe holds the settings of every stage. Their order: defaults, site file, recipe, flags."""

from pathlib import Path
from typing import Any

from dit.components import Choice
from dit.models.config import PAPER_MODELS
from infra.errors import UserError
from pipeline.identity.differences import flatten
from pipeline.settings import protocols
from pipeline.settings.base import AnyPath, merge, read_settings, validate
from pipeline.settings.extensions import Extensible
from pipeline.settings.idle import idle_by_components, idle_by_kind, idle_by_switches
from pipeline.settings.images import EncodeSettings, FidSettings
from pipeline.settings.sampling import SampleSettings
from pipeline.settings.site import Site
from pipeline.settings.text import TEXT_DEFAULTS, GenPPLSettings, LangDiTSettings, TokenizeSettings, expand_preset
from pipeline.settings.training import ModelSettings, TrainSettings

PACKAGED = {file.stem: file for file in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}
_LATER = ("source", "reference", "sample", "fid", "genppl")


class Recipe(Extensible):
    source: AnyPath | None = None
    """The images or documents to train on. Default: the site file's ImageNet or OpenWebText."""
    reference: AnyPath | None = None
    """What samples are scored against, such as ADM's .npz. Default: the site file's, or else the source."""
    encode: EncodeSettings = EncodeSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    sample: SampleSettings = SampleSettings()
    fid: FidSettings = FidSettings()
    tokenize: TokenizeSettings = TokenizeSettings()
    langdit: LangDiTSettings = LangDiTSettings()
    genppl: GenPPLSettings = GenPPLSettings()

    @property
    def task(self) -> str:
        return "text" if self.langdit.model_fields_set else "images"

    def model_components(self) -> dict[str, Choice]:
        model, langdit = self.model, self.langdit
        names = (model.network, model.block, model.objective, langdit.network, langdit.block, langdit.formulation)
        return self.choices(*names, self.encode.vae)

    def for_training(self) -> "Recipe":
        """Return it without the settings of later stages."""
        return self.model_copy(
            update={name: field.default for name, field in Recipe.model_fields.items() if name in _LATER}
        )


class RecipeFile(Recipe):
    base: str | None = None
    """Another recipe, whose settings this one changes."""


def resolve(site: Site, name: str | None, flags: dict[str, Any]) -> Recipe:
    """Without a recipe's name, the flags are those of a single stage, which may be of either kind."""
    recipe = combine(site, layers := [*recipe_layers(name, Path()), flags])
    refuse_idle([recipe], layers, by_kind=bool(name))
    return recipe


def refuse_idle(recipes: list[Recipe], layers: list[dict[str, Any]], *, by_kind: bool = True) -> None:
    """Refuse a setting that does nothing in any of the recipes. The site file serves all, so it is not checked."""
    given, defaults = [flatten(_expand_names(layer)) for layer in layers], flatten(Recipe().model_dump())
    last = {name: number for number, layer in enumerate(given) for name in layer}
    rules = [
        idle_by_switches(recipe) + (idle_by_components(recipe) + idle_by_kind(recipe) if by_kind else [])
        for recipe in recipes
    ]
    for name, number in last.items():
        found = [
            [idle for idle in own if {name, name.partition(".")[0], name.rpartition(".")[0]} & set(idle.names)]
            for own in rules
        ]
        if all(found) and given[number][name] != defaults.get(name):
            idle = found[0][-1]
            if all(last.get(switch, -1) + idle.is_looped_over <= number for switch in idle.switches):
                raise UserError(f"`{name}` {idle.reason}, so it would do nothing. Leave it out.")


def recipe_layers(name: str | None, beside: Path) -> list[dict[str, Any]]:
    return _layers(_find(name, beside), ()) if name else []


def combine(site: Site, layers: list[dict[str, Any]]) -> Recipe:
    is_text = any(layer.get("langdit") for layer in layers)
    layers = [TEXT_DEFAULTS if is_text else {}, site.given(Recipe), *layers]
    files = {"extensions": [file for layer in layers for file in layer.get("extensions", ())]}
    recipe = validate(Recipe, merge(*map(_expand_names, layers), files), "settings")
    recipe.choices(*recipe.components)
    if is_text and recipe.model.model_fields_set:
        raise UserError(
            "There are both `model` settings, which are for images, and `langdit` settings, which are for text. "
            "A text model's size is set by `langdit.depth`, `langdit.width` and so on."
        )
    if recipe.fid.features == "inception" and not recipe.fid.weights:
        return recipe.model_copy(update={"fid": recipe.fid.model_copy(update={"weights": site.inception_weights})})
    return recipe


def _expand_names(layer: dict[str, Any]) -> dict[str, Any]:
    """A named model or protocol stands for its settings, so it too overrides the layers before it."""
    model = layer.get("model", {})
    return layer | {
        "model": PAPER_MODELS.get(model.get("name"), {}) | model,
        "langdit": expand_preset(layer.get("langdit", {})),
        "sample": protocols.expand(layer.get("sample", {})),
    }


def _find(name: str, beside: Path) -> Path:
    file = PACKAGED.get(name) or beside / Path(name).expanduser()
    if not file.exists():
        raise UserError(f"There is no recipe {name}. Give a YAML file, or one of {', '.join(PACKAGED)}.")
    return file


def _layers(file: Path, children: tuple[Path, ...]) -> list[dict[str, Any]]:
    if file.resolve() in children:
        raise UserError(f"{file} is its own base. Remove a `base:` line.")
    recipe = read_settings(RecipeFile, file)
    bases = _layers(_find(recipe.base, file.parent), (*children, file.resolve())) if recipe.base else []
    return [*bases, recipe.given(Recipe)]
