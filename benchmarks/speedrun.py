"""A training step of `speedrun-b-256`, with its teacher. On an H100 the target is 1,420 images a second."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import inputs
from benchmarks.case import ON_GPU, Case
from benchmarks.images import logged_rate
from benchmarks.measure import Row, autocast, both, ceiling, rate, steady
from dit.execution import Execution
from dit.models.teacher import Teacher
from dit.training import TrainSpec, blank_batch, training_loss
from dit.weights.teachers import teacher_shape
from infra.devices import default_device
from pipeline.planning.costs import Cost
from pipeline.settings.recipe import resolve
from pipeline.settings.site import Site
from pipeline.settings.training import TrainSettings
from pipeline.tasks import task_of

RECIPE = "speedrun-b-256"


def speedrun(case: Case, scratch: Path) -> Iterator[Row]:
    """The teacher has random weights. On a GPU the batch is the recipe's, at eight times the other rows'."""
    batch, published = case.batch * (8 if ON_GPU else 1), resolve(Site(), RECIPE, {}).train.teacher
    teacher = inputs.random_dinov2(scratch / "teacher", *teacher_shape(str(published))[:2])
    size = max(case.size, 64)  # With fewer patches, none would be kept.
    recipe = resolve(Site(), RECIPE, {"encode": {"size": size}, "train": {"teacher": teacher, "global_batch": batch}})
    task, data, run = task_of(recipe), scratch / "latents", scratch / "run"
    config = task.likely_config(recipe, data)
    inputs.latent_shards(data, config, 1024, recipe.encode.vae)
    flags = ("--size", size, "--teacher", teacher, "--global-batch", batch, *case.fast_path, *case.precision)
    sides = both(
        partial(logged_rate, case, ("train", RECIPE, "--data", data, "--out", run, *flags), run, "images_per_second"),
        partial(steady, _plain_training, task.train_spec(recipe, config), recipe.train, case.steps),
    )
    gflops = Cost.of(config, recipe.train).step_gflops(recipe.train, 0) / batch
    yield Row(f"Training {RECIPE}, {size} px, batch {batch}: images", *sides, ceiling(gflops))


def _plain_training(spec: TrainSpec, settings: TrainSettings, steps: int) -> float:
    """The same modules under autocast, with compiled blocks and fused AdamW. It has no EMA and no data loading."""
    model = spec.build().to(device := default_device())
    config = model.config
    for block in model.blocks:
        block.compile(dynamic=False)
    execution = Execution(precision="bf16", compile=True)
    teacher = Teacher(str(settings.teacher), config.latent_size // config.patch, device, execution)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)
    batch = blank_batch(model, settings.global_batch, settings.global_batch).to(device)
    batch["latents"].normal_()
    batch["pixels"].random_(256)

    def train() -> None:
        for _ in range(steps):
            step()

    def step() -> None:
        batch.tensors["features"] = teacher(batch["pixels"])
        with autocast():
            loss = training_loss(model, batch, settings.routing_at(0, config))["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return rate(train, steps * settings.global_batch)
