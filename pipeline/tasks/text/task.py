from collections.abc import Callable
from functools import partial
from typing import Any

from dit.models.langdit_config import LangDiTConfig
from dit.weights.native import GPT2_VOCABULARY
from infra.errors import UserError
from infra.launch.jobs import Job
from infra.storage.files import Location
from pipeline.identity.networks import find_tokenizer
from pipeline.settings.recipe import Recipe
from pipeline.settings.site import Site
from pipeline.shards.format import ShardManifest
from pipeline.stages.genppl import GenPPL, fetch_scorer
from pipeline.stages.tokenize import Tokenize
from pipeline.tasks.base import Download, Task
from pipeline.tasks.text.dataset import TokenDataset
from pipeline.tasks.text.generator import TextGenerator, fetch_tokenizer
from pipeline.text.tokenizer import check_tokenizer


class Text(Task):
    shards_kind, site_source, score_section, generator = "tokens", "openwebtext", "genppl", TextGenerator

    def default_shards(self, recipe: Recipe, site: Site, source: Location | None) -> Location:
        return site.tokens_folder(source, recipe.tokenize.tokenizer)

    def prepare(self, recipe: Recipe, source: Location, data: Location) -> tuple[Job, LangDiTConfig, None]:
        job = Tokenize.of(source, data, recipe.tokenize)
        return job, recipe.langdit.config(job.recorded["vocabulary"], recipe.model_components()), None

    def likely_config(self, recipe: Recipe, data: Location) -> LangDiTConfig:
        vocabulary = recipe.langdit.vocabulary or GPT2_VOCABULARY
        if shards := self.shards_in(data):
            check_tokenizer(recipe.tokenize.tokenizer, data, shards.settings)
            vocabulary = shards.settings["vocabulary"]
        return recipe.langdit.config(vocabulary, recipe.model_components())

    def layer_of(self, config: LangDiTConfig) -> dict[str, Any]:
        return {"langdit": {"length": config.length}}

    def dataset(self, recipe: Recipe, data: Location) -> TokenDataset:
        wanted = recipe.tokenize.tokenizer
        if not data.exists():
            raise UserError(f"{data} does not exist. Make it with `dit tokenize SOURCE {data} --tokenizer {wanted}`.")
        if recipe.train.init_from and "shortcut_warmup" not in recipe.langdit.model_fields_set:
            # A trained model relies on its shortcut from the first step.
            recipe = recipe.model_copy(update={"langdit": recipe.langdit.model_copy(update={"shortcut_warmup": 0})})
        dataset = TokenDataset(data, ShardManifest.read(data, "tokens"), self.likely_config(recipe, data), recipe)
        if (tokens := dataset.tokens(validation=False)) < dataset.config.length:
            raise UserError(
                f"{data} has {tokens:,} tokens to train on, fewer than one sequence of "
                f"{dataset.config.length:,}. Use more text, or a lower --langdit.length."
            )
        return dataset

    def decoder(self, recipe: Recipe, data: Location, *, trains: bool) -> Download | None:
        shards = self.shards_in(data)
        name = recipe.sample.decoder or (shards and find_tokenizer(shards.settings["tokenizer"], data))
        return (fetch_tokenizer, name) if name else None

    def score(self, recipe: Recipe, data: Location, site: Site, source: Location | None, **job: Any) -> Job:
        return GenPPL(settings=recipe.genppl, **job)

    def downloads(self, recipe: Recipe) -> dict[str, Callable[[], object]]:
        names, scorer = filter(None, (recipe.tokenize.tokenizer, recipe.sample.decoder)), recipe.genppl.scorer
        found: dict[str, Callable[[], object]] = {f"tokenizer {name}": partial(fetch_tokenizer, name) for name in names}
        return found | {f"scorer {scorer}": partial(fetch_scorer, scorer)}
