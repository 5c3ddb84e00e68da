from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from dit.models.autoencoder import autoencoder_of, vae_folder
from dit.models.config import DiTConfig
from dit.models.vae import vae_gflops
from dit.weights.native import Description, Latents
from infra.errors import UserError
from infra.launch.jobs import Job
from infra.storage.files import Location, locate
from pipeline.identity.networks import find_vae
from pipeline.results.paper import IMAGENET_IMAGES
from pipeline.scoring.networks import Network
from pipeline.settings.recipe import Recipe
from pipeline.settings.site import Site
from pipeline.shards import latents
from pipeline.shards.format import ShardManifest
from pipeline.stages.encode import Encode
from pipeline.stages.fid import Score
from pipeline.tasks.base import Download, Generator, Task
from pipeline.tasks.images.dataset import LatentDataset
from pipeline.tasks.images.decoders import choose_decoder, fetch_decoder
from pipeline.tasks.images.generator import ImageGenerator

_IMAGENET_CLASSES = 1000


class Images(Task):
    shards_kind, site_source, score_section, generator = "latents", "imagenet", "fid", ImageGenerator

    def default_shards(self, recipe: Recipe, site: Site, source: Location | None) -> Location:
        return site.latents_folder(source, recipe.encode.size, recipe.encode.split)

    def prepare(self, recipe: Recipe, source: Location, data: Location) -> tuple[Job, DiTConfig, set[int]]:
        job = Encode.of(source, data, recipe.encode, recipe)
        return job, _config(recipe, len(job.source.classes)), {entry.label for entry in job.source.entries}

    def preparation_cost(self, recipe: Recipe) -> tuple[float, float]:
        size, images = recipe.encode.size, 0 if recipe.source else IMAGENET_IMAGES
        return latents.VIEWS * images * vae_gflops("encoder", size), images * latents.example_bytes(size)

    def likely_config(self, recipe: Recipe, data: Location) -> DiTConfig:
        shards = self.shards_in(data)
        return _config(recipe, len(shards.classes or ()) if shards else recipe.model.classes or _IMAGENET_CLASSES)

    def layer_of(self, config: DiTConfig) -> dict[str, Any]:
        return {"encode": {"size": config.image_size}}

    def dataset(self, recipe: Recipe, data: Location) -> LatentDataset:
        wanted = recipe.encode.size
        if not data.exists():
            raise UserError(
                f"{data} does not exist. Make it with `dit encode SOURCE {data} --size {wanted}`. "
                "With `imagenet` in the site file, the two paths may be left out."
            )
        shards = ShardManifest.read(data, "latents")
        if (size := shards.settings["size"]) != wanted:
            raise UserError(
                f"The recipe is for {wanted} px, but {data} was encoded at {size} px. "
                f"Encode with --size {wanted}, or train with --size {size}."
            )
        made, own = shards.settings, recipe.choices(recipe.encode.vae).get(recipe.encode.vae)
        if (own and own.identity) != (made["encoder"] if made.get("components") else None):
            raise UserError(
                f"{data} was encoded by another autoencoder, or another version of it: {made['vae']}. "
                "The recipe's `encode.vae`, `extensions` and `components` must be those that made the shards."
            )
        return LatentDataset(data, shards, _config(recipe, len(shards.classes or ())), recipe)

    def foreseen_generator(self, recipe: Recipe, config: Any, labels: Collection[int] | None = None) -> Generator:
        unseen = recipe.train.unseen_labels(range(config.classes) if labels is None else labels, config.classes)
        return ImageGenerator(Description(model=config, kind="ema", latents=Latents(unseen_labels=unseen)), recipe)

    def decoder(self, recipe: Recipe, data: Location, *, trains: bool) -> Download | None:
        shards = self.shards_in(data)
        if recipe.choices(recipe.encode.vae) or (shards and shards.settings.get("components")):
            return None
        if shards:
            return fetch_decoder, choose_decoder(recipe.sample, find_vae(latents.described(shards), data))
        name = choose_decoder(recipe.sample, Latents(vae=recipe.encode.vae)) if trains else recipe.sample.decoder
        return (fetch_decoder, name) if name else None

    def score(self, recipe: Recipe, data: Location, site: Site, source: Location | None, **job: Any) -> Job:
        """The reference is the recipe's; or for ImageNet the site's; or else the images of the run's own data."""
        if recipe.fid.size not in (None, size := recipe.encode.size):
            raise UserError("`fid.size` crops only image folders, and these are samples. Leave it out.")
        score = partial(Score, settings=recipe.fid, **job)
        if recipe.reference:
            return score(reference=recipe.reference)
        if size in site.references and data.resolve() == site.latents_folder(None, size).resolve():
            return score(reference=site.references[size])
        source = source or locate(ShardManifest.read(data, "latents").settings["source"]["location"])
        if size in site.references and site.imagenet and source.resolve() == site.imagenet.resolve():
            return score(reference=site.references[size])
        return score(reference=source, encoded_as=data)

    def downloads(self, recipe: Recipe) -> dict[str, Callable[[], object]]:
        found: dict[str, Callable[[], object]] = {}
        if not recipe.choices(recipe.encode.vae):
            found[f"VAE {recipe.encode.vae}"] = partial(vae_folder, recipe.encode.vae)
        if decoder := recipe.sample.decoder:
            found[f"decoder {decoder}"] = partial(fetch_decoder, decoder)
        return found | {f"features {recipe.fid.weights or recipe.fid.features}": partial(Network.fetch, recipe.fid)}


def _config(recipe: Recipe, classes: int) -> DiTConfig:
    autoencoder = autoencoder_of(recipe.encode.vae, choices := recipe.model_components())
    config = recipe.model.config(
        recipe.encode.size, classes, choices, channels=autoencoder.channels, stride=autoencoder.stride
    )
    recipe.train.check_routing(config)
    return config
