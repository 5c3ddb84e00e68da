"""Every stage of a recipe, each in its own folder."""

from pathlib import Path
from typing import Any

from infra.errors import UserError
from infra.launch.local import count_ranks
from infra.telemetry.terminal import say
from pipeline.manifests import MANIFEST
from pipeline.scoring.networks import Network
from pipeline.settings.recipe import Recipe
from pipeline.shards.format import ShardManifest
from pipeline.sources.folders import open_source
from pipeline.stages.encode import encode
from pipeline.stages.fid import fid, open_reference, uses_stored_statistics
from pipeline.stages.options import Options, show_plan
from pipeline.stages.sample import check_request, fetch_decoder, sample
from pipeline.stages.train import plan_execution, train
from pipeline.training.checkpoints import newest_step


def run(recipe: Recipe, source_path: Path, data: Path, out: Path, options: Options) -> dict[str, Any] | None:
    # What a late stage would refuse is refused now, not after weeks of training.
    source = open_source(source_path)
    config = recipe.model.config(recipe.encode.size, len(source.classes))
    plan_execution(recipe.train, config, count_ranks(options.ranks_per_node))
    check_request(recipe.sample, config.classes, can_guide=recipe.train.label_dropout > 0)
    if recipe.sample.count < 2:
        raise UserError("A score needs at least 2 samples. Raise `sample.count`.")
    reference = open_reference(recipe.reference, config.image_size) if recipe.reference else None
    if not options.dry_run:
        fetch_decoder(recipe.sample.decoder or recipe.encode.vae)
        network = Network.fetch(recipe.fid)
        if reference:
            uses_stored_statistics(reference, network)
            if not newest_step(out / "run"):
                reference.check(recipe.fid.reference_count or reference.count)

    encode(source, data, recipe.encode, options)
    if options.dry_run:
        if (data / MANIFEST).exists():
            train(recipe, data, out / "run", options)
        else:
            show_plan("train", {"model": config.model_dump(mode="json"), "train": recipe.train.model_dump(mode="json")})
        show_plan("sample", recipe.sample.model_dump(mode="json"))
        show_plan("fid", recipe.fid.model_dump(mode="json"))
        return None
    train(recipe, data, out / "run", options)
    step = recipe.sample.step or recipe.train.steps
    samples = out / "samples" / f"step-{step:08d}"
    sample(out / "run", samples, recipe.sample.model_copy(update={"step": step}), options)
    say(f"Scoring on {recipe.fid.features} features.")
    if recipe.reference:
        return fid(samples, recipe.reference, recipe.fid, options)
    skipped = {name for shard in ShardManifest.read(data, "latents").shards for name in shard.skipped}
    return fid(samples, source_path, recipe.fid, options, leave_out=skipped)
