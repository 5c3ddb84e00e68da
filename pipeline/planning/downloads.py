"""The pretrained weights that a recipe needs, from its first stage to its last."""

from collections.abc import Callable, Iterable
from functools import partial

from pipeline.folders.weights import find_weights
from pipeline.settings.recipe import Recipe
from pipeline.tasks import task_of


def downloads(recipes: Iterable[Recipe]) -> dict[str, Callable[[], object]]:
    """For each title, return a call that fetches the weights unless they are cached."""
    return {title: call for recipe in recipes for title, call in _of(recipe).items()}


def _of(recipe: Recipe) -> dict[str, Callable[[], object]]:
    found = task_of(recipe).downloads(recipe)
    if recipe.train.init_from:
        found[f"initial weights {recipe.train.init_from}"] = partial(find_weights, recipe.train.init_from)
    return found
