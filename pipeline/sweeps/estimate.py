"""What a dry run of a sweep prints."""

from dit.weights.native import checkpoints
from infra.telemetry.terminal import table
from pipeline import costs
from pipeline.folders import Output, run_output, stored_settings
from pipeline.manifests import MANIFEST
from pipeline.results.paper import IMAGENET_IMAGES
from pipeline.results.scores import scores_in
from pipeline.sweeps.sweep import Member, Sweep
from pipeline.trials import Evaluation

_FLOPS_PER_GFLOP = 2e9  # the paper counts a multiply-add as one
_SAMPLING = {"count", "steps", "guidance", "guidance_interval", "temperature", "seed", "labels", "shard_size"}


def estimate(sweep: Sweep, tflops: float) -> str:
    jobs: list[tuple[str, float | None, float, float]] = []
    size, is_encoded = sweep.recipe.encode.size, (sweep.data / MANIFEST).is_file()
    if any(member.trial.trains for member in sweep.members) and not is_encoded:
        images = (
            0 if sweep.recipe.source or sweep.recipe.is_text else IMAGENET_IMAGES
        )  # counting would take as long as listing
        title = f"make {sweep.data}" + ("" if images else " (not estimated)")
        jobs.append((title, None, costs.encoding_gflops(size, images), images * costs.latent_bytes(size)))
    done = set()
    for member in sweep.largest_first():
        trial, model, train = member.trial, member.model, member.trial.recipe.train
        if trial.trains:
            if _is_trained(member, is_encoded):
                done.add(len(jobs))
            stored: float = train.keep_checkpoints * costs.checkpoint_bytes(model) + costs.snapshot_bytes(
                model, train, 0
            )
            jobs.append((f"train {trial.name}", model.gflops, member.training_gflops, stored))
        for each in trial.evaluations:
            if _is_scored(each):
                done.add(len(jobs))
            count, work = each.settings.count, costs.evaluation_gflops(model, each.settings)
            stored = costs.sample_bytes(model, count, count * each.settings.npz)
            jobs.append((f"sample and score {trial.name} {each.name}", model.gflops, work, stored))

    def cells(work: float, stored: float) -> tuple[str, ...]:
        return f"{work:.3g}", f"{work * _FLOPS_PER_GFLOP / (tflops * 1e12) / 3600:,.1f}", f"{stored / 1e9:,.1f}"

    rows: list[tuple[str, ...]] = [("job", "Gflops a dense pass", "Gflops in all", "GPU-hours", "GB", "")]
    for number, (title, gflops, work, stored) in enumerate(jobs):
        rows.append((title, f"{gflops:.5g}" if gflops else "", *cells(work, stored), "done" * (number in done)))
    left = [job for number, job in enumerate(jobs) if number not in done]
    rows.append(("total to do", "", *cells(sum(job[2] for job in left), sum(job[3] for job in left)), ""))
    return (
        f"{table(rows, '<>>>><')}\n\nOutput: {sweep.out}.\n"
        f"GPU-hours assume a steady {tflops:g} TFLOP/s (--tflops), which small models do not reach. "
        "Scoring is left out."
    )


def _is_trained(member: Member, is_encoded: bool) -> bool:
    """It refuses a run of other settings. Without shards, the model is only a guess."""
    run, train = member.trial.run, member.trial.recipe.train
    model = {"model": member.model.model_dump(mode="json")} if is_encoded else {}
    run_output(run, model | {"train": train.model_dump(mode="json")}).check()
    return max(checkpoints(run), default=0) >= train.steps


def _is_scored(evaluation: Evaluation) -> bool:
    if stored := stored_settings(evaluation.samples, "samples", "texts"):
        wanted = evaluation.settings.model_dump(mode="json", include=_SAMPLING)
        Output(evaluation.samples, "samples" if "size" in stored else "texts", wanted).check()
    return len(scores_in(evaluation.samples)) >= len(evaluation.scorings)
