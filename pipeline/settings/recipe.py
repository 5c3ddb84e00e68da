"""A recipe holds the settings of every stage. Their order: defaults, site file, recipe, flags."""

from pathlib import Path
from typing import Any

from dit.models.config import PAPER_MODELS
from infra.errors import UserError
from pipeline.settings import protocols
from pipeline.settings.base import AnyPath, Settings, merge, validate
from pipeline.settings.site import Site
from pipeline.settings.stages import EncodeSettings, FidSettings, ModelSettings, SampleSettings, TrainSettings
from pipeline.settings.yaml_file import read_yaml

PACKAGED = {file.stem: file for file in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}


class Recipe(Settings):
    source: AnyPath | None = None
    """The class folders to train on. Default: the site file's ImageNet."""
    reference: AnyPath | None = None
    """What samples are scored against, such as ADM's .npz. Default: the site file's, or else the source."""
    encode: EncodeSettings = EncodeSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    sample: SampleSettings = SampleSettings()
    fid: FidSettings = FidSettings()


class RecipeFile(Recipe):
    base: str | None = None
    """Another recipe, whose settings this one changes."""


def resolve(site: Site, name: str | None, flags: dict[str, Any]) -> Recipe:
    return combine(site, [*recipe_layers(name, Path()), flags])


def recipe_layers(name: str | None, beside: Path) -> list[dict[str, Any]]:
    return _layers(_find(name, beside), ()) if name else []


def combine(site: Site, layers: list[dict[str, Any]]) -> Recipe:
    recipe = validate(Recipe, merge(*map(_expand_names, [site.given(Recipe), *layers])), "settings")
    if recipe.fid.features == "inception" and not recipe.fid.weights:
        return recipe.model_copy(update={"fid": recipe.fid.model_copy(update={"weights": site.inception_weights})})
    return recipe


def _expand_names(layer: dict[str, Any]) -> dict[str, Any]:
    """A named model or protocol stands for its settings, so it too overrides the layers before it."""
    model = layer.get("model", {})
    return layer | {
        "model": PAPER_MODELS.get(model.get("name"), {}) | model,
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
    recipe = validate(RecipeFile, read_yaml(file), str(file))
    bases = _layers(_find(recipe.base, file.parent), (*children, file.resolve())) if recipe.base else []
    return [*bases, recipe.given(Recipe)]
