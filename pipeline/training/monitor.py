"""Logs the steps' numbers, and stops a run that has diverged. Only here does the loop wait for the device."""

import math
import time
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor

from infra.errors import Fault
from infra.telemetry import gauges
from infra.telemetry.metrics import MetricsLog
from infra.telemetry.terminal import duration, say
from pipeline.settings.stages import TrainSettings
from pipeline.training.meters import Meters

MAX_SKIPS_IN_A_ROW = 10
_MAX_UNCHECKED_STEPS = 100


class Monitor:
    """Every rank has one, and its methods are collectives. Only the leader has a `log`."""

    def __init__(
        self, settings: TrainSettings, log: MetricsLog | None, meters: Meters, image_flops: float, ceiling_flops: float
    ) -> None:
        self._settings, self._log, self._meters = settings, log, meters
        self._image_flops, self._ceiling_flops = image_flops, ceiling_flops
        self._skipped = 0
        self._on_device: list[dict[str, Tensor]] = []
        self._window: list[dict[str, float]] = []
        self._skips_in_a_row = 0
        self._window_start = time.perf_counter()

    def record(self, step: int, numbers: dict[str, Tensor]) -> None:
        """`step` counts the steps that are done."""
        self._on_device.append(numbers)
        gauges.note_progress(step, self._settings.steps)
        is_logged = step % self._settings.log_every == 0 or step == self._settings.steps
        if is_logged or len(self._on_device) == _MAX_UNCHECKED_STEPS:
            self.check(step)
        if is_logged:
            self._report(step)

    def check(self, step: int) -> None:
        if not self._on_device:
            return
        names = list(self._on_device[0])
        table = torch.stack([torch.stack([numbers[name] for numbers in self._on_device]).double() for name in names], 1)
        self._on_device.clear()
        dist.all_reduce(table)
        for row in (table / dist.get_world_size()).tolist():
            self._window.append(dict(zip(names, row, strict=True)))
            self._skips_in_a_row = 0 if self._window[-1]["applied"] else self._skips_in_a_row + 1
            if self._skips_in_a_row and self._log:
                self._skipped += 1
                gauges.show(skipped_steps_total=self._skipped)
            if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
                raise Fault(
                    f"By step {step:,} the gradient had not been finite for {MAX_SKIPS_IN_A_ROW} steps in a row. "
                    "None of them was applied, so every checkpoint is finite. Try --precision fp32, "
                    "or a new run with a lower --learning-rate or with --clip-norm."
                )

    def _report(self, step: int) -> None:
        window, self._window = self._window, []
        start, self._window_start = self._window_start, time.perf_counter()
        of_this_rank = self._meters.read(self._window_start - start)
        if not self._log:
            return
        seconds_per_step = (self._window_start - start) / len(window)
        images_per_second = self._settings.global_batch / seconds_per_step
        applied = [numbers for numbers in window if numbers["applied"]]
        names = [name for name in window[0] if name != "applied"]
        row = {name: fmean(numbers[name] for numbers in applied) if applied else math.nan for name in names} | {
            "learning_rate": self._settings.learning_rate_at(step - 1),
            "skipped_steps": len(window) - len(applied),
            "images_per_second": images_per_second,
            "utilisation": images_per_second * self._image_flops / self._ceiling_flops,
            "seconds_left": (self._settings.steps - step) * seconds_per_step,
        }
        self._log.write(step, row | of_this_rank)
        interval = self._settings.checkpoint_every * seconds_per_step
        shown = {name: value for name, value in row.items() if name != "skipped_steps"}
        gauges.show(**shown, checkpoint_interval_seconds=interval)
        total = f"{self._settings.steps:,}"
        say(
            f"step {step:>{len(total)},}/{total}  loss {row['loss']:.4f}  grad norm {row['grad_norm']:6.3f}  "
            f"{images_per_second:7,.1f} images/s  utilisation {row['utilisation']:3.0%}  "
            f"{duration(row['seconds_left'])} left"
            + (f"  ({row['skipped_steps']} non-finite steps skipped)" if row["skipped_steps"] else "")
        )
