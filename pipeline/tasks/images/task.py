from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from dit.components import find
from dit.models.autoencoder import autoencoder_of
from dit.models.config import LATENT_CHANNELS, PIXELS_PER_LATENT, DiTConfig
from dit.models.vae import vae_gflops
from dit.objectives.base import Objective
from dit.objectives.flow.loss import Flow
from dit.objectives.flow.time_shift import shift_for
from dit.weights.latent_spaces import is_known_space, likely_space, vae_folder
from dit.weights.native import DEFAULT_VAE, Description, Latents
from dit.weights.teachers import teacher_folder, teacher_shape
from infra.errors import UserError
from infra.launch.jobs import Job
from infra.storage.files import Location, locate
from pipeline.identity.networks import find_vae, known_vae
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
        return site.latents_folder(source, recipe.encode)

    def prepare(self, recipe: Recipe, source: Location, data: Location) -> tuple[Job, DiTConfig, set[int]]:
        _check_crops(recipe, data, recipe.encode.crops)
        job = Encode.of(source, data, recipe.encode, recipe)
        return job, _config(recipe, len(job.source.classes)), {entry.label for entry in job.source.entries}

    def preparation_cost(self, recipe: Recipe) -> tuple[float, float]:
        size, images = recipe.encode.size, 0 if recipe.source else IMAGENET_IMAGES
        example_bytes = latents.example_bytes(size, *_likely_shape(recipe), crops=recipe.encode.crops)
        return latents.VIEWS * images * vae_gflops("encoder", size), images * example_bytes

    def likely_config(self, recipe: Recipe, data: Location) -> DiTConfig:
        shards = self.shards_in(data)
        return _config(
            recipe, len(shards.classes or ()) if shards else recipe.model.classes or _IMAGENET_CLASSES, shards
        )

    def layer_of(self, config: DiTConfig) -> dict[str, Any]:
        return {"encode": {"size": config.image_size}}

    def dataset(self, recipe: Recipe, data: Location) -> LatentDataset:
        wanted = recipe.encode.size
        if not data.exists():
            flags = (
                f" --vae {recipe.encode.vae}" * (recipe.encode.vae != DEFAULT_VAE) + " --crops" * recipe.encode.crops
            )
            raise UserError(
                f"{data} does not exist. Make it with `dit encode SOURCE {data} --size {wanted}{flags}`. "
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
        _check_autoencoder(recipe.encode.vae, data, shards)
        _check_crops(recipe, data, made.get("crops", False))
        return LatentDataset(data, shards, _config(recipe, len(shards.classes or ()), shards), recipe)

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
        whole = recipe.encode.model_copy(update={"split": None})
        if size in site.references and data.resolve() == site.latents_folder(None, whole).resolve():
            return score(reference=site.references[size])
        source = source or locate(ShardManifest.read(data, "latents").settings["source"]["location"])
        if size in site.references and site.imagenet and source.resolve() == site.imagenet.resolve():
            return score(reference=site.references[size])
        return score(reference=source, encoded_as=data)

    def downloads(self, recipe: Recipe) -> dict[str, Callable[[], object]]:
        found: dict[str, Callable[[], object]] = {}
        if not recipe.choices(recipe.encode.vae):
            found[f"VAE {recipe.encode.vae}"] = partial(vae_folder, recipe.encode.vae)
        if teacher := recipe.train.teacher:
            found[f"teacher {teacher}"] = partial(teacher_folder, teacher)
        if decoder := recipe.sample.decoder:
            found[f"decoder {decoder}"] = partial(fetch_decoder, decoder)
        return found | {f"features {recipe.fid.weights or recipe.fid.features}": partial(Network.fetch, recipe.fid)}


def _likely_shape(recipe: Recipe) -> tuple[int, int]:
    autoencoder = autoencoder_of(recipe.encode.vae, recipe.choices(recipe.encode.vae))
    return autoencoder.channels, autoencoder.stride


def _config(recipe: Recipe, classes: int, shards: ShardManifest | None = None) -> DiTConfig:
    channels, stride = latents.shape_of(shards) if shards else _likely_shape(recipe)
    model, train, choices, size = recipe.model, recipe.train, recipe.model_components(), recipe.encode.size
    is_flow = issubclass(find(Objective, model.objective, choices), Flow)
    if not is_flow and (model.class_token or model.time_shift not in (None, 1)):
        raise UserError(f"`class_token` and `time_shift` are for flow matching, not for {model.objective}.")
    if train.teacher and not (train.alignment_weight or model.class_token or train.auxiliary_losses):
        raise UserError("Without an `alignment_weight` or `class_token`, the teacher would do nothing. Leave it out.")
    derived: dict[str, Any] = {"channels": channels, "stride": stride}
    if is_flow and (channels, stride) != (LATENT_CHANNELS, PIXELS_PER_LATENT) and recipe.encode.vae not in choices:
        derived["time_shift"] = shift_for((channels, size // stride, size // stride))
    if train.teacher:
        derived["teacher_width"] = teacher_shape(train.teacher).hidden_size
    train.check_routing(config := model.config(size, classes, choices, **derived))
    return config


def _check_autoencoder(name: str, data: Location, shards: ShardManifest) -> None:
    """A recipe that names no autoencoder takes any. One that names another than Stable Diffusion's is tuned for it."""
    if name == DEFAULT_VAE or not is_known_space(name):
        return
    shape, known, made = likely_space(name)[:2], known_vae(name), shards.settings
    is_same = known.encoder == made["encoder"] if known and "encoder" in made else name == made["vae"]
    if shape != latents.shape_of(shards) or not (is_same or shape == (LATENT_CHANNELS, PIXELS_PER_LATENT)):
        raise UserError(
            f"The recipe is for {name}, with {shape[0]} channels at a stride of {shape[1]}, but {data} was "
            f"encoded by another: {made['vae']}. Encode with that one, or change `encode.vae` in the recipe."
        )


def _check_crops(recipe: Recipe, data: Location, has_crops: bool) -> None:
    if recipe.train.teacher and not has_crops:
        raise UserError(
            f"A teacher needs the images' pixels, which {data} does not hold. "
            "Encode into a new folder with --crops, or with `encode: {crops: true}` in the recipe."
        )
