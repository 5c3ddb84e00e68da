"""What a dry run of a sweep prints."""

from collections.abc import Iterator
from typing import NamedTuple

from dit.weights.native import checkpoints
from infra.telemetry.terminal import table
from pipeline.folders.manifests import MANIFEST
from pipeline.folders.output import Output, run_output, stored_settings
from pipeline.planning.forecast import Forecast, forecast
from pipeline.planning.pace import ASSUMED_GPU, GPUS_IN_A_NODE
from pipeline.planning.trials import Evaluation
from pipeline.results.scores import scores_in
from pipeline.settings.idle import idle_in_a_run
from pipeline.stages.sample import evaluation_gflops
from pipeline.sweeps.sweep import Member, Sweep
from pipeline.tasks import task_of

_FLOPS_PER_GFLOP = 2e9  # the paper counts a multiply-add as one
_SAMPLING = {"count", "steps", "guidance", "guidance_interval", "guide", "temperature", "seed", "labels", "shard_size"}


class _Work(NamedTuple):
    title: str
    gflops_of_a_pass: float | None
    gflops: float
    stored_bytes: float
    is_done: bool = False
    forecast: Forecast | None = None

    def gpu_hours(self, tflops: float) -> float:
        if self.forecast:
            return self.forecast.ranks * self.forecast.hours
        return self.gflops * _FLOPS_PER_GFLOP / (tflops * 1e12) / 3600


def estimate(sweep: Sweep, gpus: int | None, tflops: float) -> str:
    jobs = list(_jobs(sweep, gpus, tflops))
    left = [job for job in jobs if not job.is_done]
    total = _Work("total to do", None, sum(job.gflops for job in left), sum(job.stored_bytes for job in left))
    rows = [
        ("job", "Gflops a dense pass", "Gflops in all", "GPU-hours", "GB", "GPUs", "hours", "GB a GPU", "limit", "")
    ]
    rows += [_row(job, job.gpu_hours(tflops)) for job in jobs]
    rows.append(_row(total, sum(job.gpu_hours(tflops) for job in left)))
    return (
        f"{table(rows, '<>>>>>>><<')}\n\nOutput: {sweep.out}.\n"
        f"This is a model. It assumes {gpus or GPUS_IN_A_NODE} x {ASSUMED_GPU} at a steady {tflops:g} TFLOP/s each "
        "(--tflops), and for training a floor that the host sets. "
        "Scoring and traffic between nodes are left out."
    )


def _row(job: _Work, gpu_hours: float) -> tuple:
    one_pass, own = f"{job.gflops_of_a_pass:.5g}" if job.gflops_of_a_pass else "", job.forecast
    training = (str(own.ranks), f"{own.hours:,.1f}", f"{own.gigabytes:,.0f}", own.limit) if own else ("",) * 4
    sizes = (f"{job.gflops:.3g}", f"{gpu_hours:,.1f}", f"{job.stored_bytes / 1e9:,.1f}")
    return (job.title, one_pass, *sizes, *training, "done" * job.is_done)


def _jobs(sweep: Sweep, gpus: int | None, tflops: float) -> Iterator[_Work]:
    if any(member.trial.trains for member in sweep.members) and not (sweep.data / MANIFEST).is_file():
        gflops, size = task_of(sweep.recipe).preparation_cost(sweep.recipe)
        yield _Work(f"make {sweep.data}" + ("" if size else " (not estimated)"), None, gflops, size)
    for member in sweep.largest_first():
        trial, cost, train = member.trial, member.cost, member.trial.recipe.train
        if trial.trains:
            stored = train.keep_checkpoints * cost.checkpoint_bytes(train) + cost.snapshot_bytes(train, 0)
            expected = forecast(trial.recipe, member.model, trial.most_ranks or gpus, tflops)
            is_done = _is_trained(member, (sweep.data / MANIFEST).is_file())
            yield _Work(f"train {trial.name}", cost.gflops, member.training_gflops, stored, is_done, expected)
        for each in trial.evaluations:
            generator = task_of(member.model).foreseen_generator(each.scorings[0], member.model)
            gflops = evaluation_gflops(generator, cost, each.settings)
            stored = generator.bytes_needed(each.settings, each.settings.count)
            yield _Work(f"sample and score {trial.name} {each.name}", cost.gflops, gflops, stored, _is_scored(each))


def _is_trained(member: Member, is_encoded: bool) -> bool:
    """It refuses a run of other settings. Without shards, the model is only a guess."""
    run, train = member.trial.run, member.trial.recipe.train
    model = {"model": member.model.model_dump(mode="json")} if is_encoded else {}
    run_output(run, model | {"train": train.model_dump(mode="json")}, idle_in_a_run(member.trial.recipe)).check()
    return max(checkpoints(run), default=0) >= train.steps


def _is_scored(evaluation: Evaluation) -> bool:
    if stored := stored_settings(evaluation.samples, "samples", "texts"):
        wanted = evaluation.settings.model_dump(mode="json", include=_SAMPLING)
        Output(evaluation.samples, "samples" if "size" in stored else "texts", wanted).check()
    return len(scores_in(evaluation.samples)) >= len(evaluation.scorings)
