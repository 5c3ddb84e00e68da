"""The pretrained weights that a recipe needs, from its first stage to its last."""

from collections.abc import Callable, Iterable
from functools import partial

from dit.models.vae import vae_folder
from pipeline.folders.weights import find_weights
from pipeline.sampling.decoders import fetch_decoder
from pipeline.sampling.text import fetch_tokenizer
from pipeline.scoring.networks import Network
from pipeline.settings.recipe import Recipe
from pipeline.stages.genppl import fetch_scorer


def downloads(recipes: Iterable[Recipe]) -> dict[str, Callable[[], object]]:
    """By what each is, a call that fetches it unless it is cached."""
    return {title: call for recipe in recipes for title, call in _of(recipe).items()}


def _of(recipe: Recipe) -> dict[str, Callable[[], object]]:
    decoder, found = recipe.sample.decoder, dict[str, Callable[[], object]]()
    if recipe.is_text:
        for name in filter(None, (recipe.tokenize.tokenizer, decoder)):
            found[f"tokenizer {name}"] = partial(fetch_tokenizer, name)
        found[f"scorer {recipe.genppl.scorer}"] = partial(fetch_scorer, recipe.genppl.scorer)
    else:
        found[f"VAE {recipe.encode.vae}"] = partial(vae_folder, recipe.encode.vae)
        if decoder:
            found[f"decoder {decoder}"] = partial(fetch_decoder, decoder)
        found[f"features {recipe.fid.weights or recipe.fid.features}"] = partial(Network.fetch, recipe.fid)
    if recipe.train.init_from:
        found[f"initial weights {recipe.train.init_from}"] = partial(find_weights, recipe.train.init_from)
    return found
