"""What a dry run of a sweep prints."""

from infra.telemetry.terminal import table
from pipeline import costs
from pipeline.manifests import MANIFEST
from pipeline.results.paper import IMAGENET_IMAGES
from pipeline.sweeps.sweep import Sweep

_FLOPS_PER_GFLOP = 2e9  # the paper counts a multiply-add as one


def estimate(sweep: Sweep, tflops: float) -> str:
    jobs: list[tuple[str, float | None, float, float]] = []
    size = sweep.recipe.encode.size
    if any(member.trial.trains for member in sweep.members) and not (sweep.data / MANIFEST).is_file():
        images = (
            0 if sweep.recipe.source or sweep.recipe.is_text else IMAGENET_IMAGES
        )  # counting would take as long as listing
        title = f"make {sweep.data}" + ("" if images else " (not estimated)")
        jobs.append((title, None, costs.encoding_gflops(size, images), images * costs.latent_bytes(size)))
    for member in sweep.largest_first():
        trial, model, train = member.trial, member.model, member.trial.recipe.train
        if trial.trains:
            stored = train.keep_checkpoints * costs.checkpoint_bytes(model) + costs.snapshot_bytes(model, train, 0)
            jobs.append((f"train {trial.name}", model.gflops, member.training_gflops, stored))
        for each in trial.evaluations:
            count, work = each.settings.count, costs.evaluation_gflops(model, each.settings)
            stored = costs.sample_bytes(model, count, count * each.settings.npz)
            jobs.append((f"sample and score {trial.name} {each.name}", model.gflops, work, stored))

    def cells(work: float, stored: float) -> tuple[str, ...]:
        return f"{work:.3g}", f"{work * _FLOPS_PER_GFLOP / (tflops * 1e12) / 3600:,.1f}", f"{stored / 1e9:,.1f}"

    rows: list[tuple[str, ...]] = [("job", "Gflops a pass", "Gflops in all", "GPU-hours", "GB")]
    rows += [(title, f"{gflops:.5g}" if gflops else "", *cells(work, stored)) for title, gflops, work, stored in jobs]
    rows.append(("total", "", *cells(sum(job[2] for job in jobs), sum(job[3] for job in jobs))))
    return (
        f"{table(rows, '<>>>>')}\n\nOutput: {sweep.out}. Finished work is listed too, and will not be done again.\n"
        f"GPU-hours assume a steady {tflops:g} TFLOP/s (--tflops), which small models do not reach. "
        "Scoring is left out."
    )
