"""Logs the steps' numbers, and stops a run that has diverged. Only here does the loop wait for the device."""

import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from infra.errors import Fault
from infra.telemetry import gauges
from infra.telemetry.metrics import MetricsLog
from infra.telemetry.terminal import duration, say
from pipeline.settings.training import TrainSettings
from pipeline.training.meters import Meters

MAX_SKIPS_IN_A_ROW = 10
_MAX_UNCHECKED_STEPS = 100


class Pace(NamedTuple):
    unit: str
    """What the rate counts: images or tokens."""
    units_in_a_step: int
    gflops_of_step: Callable[[int], float]
    """It counts multiply-adds, each of which is two of the ceiling's operations."""
    ceiling_flops: float


class Monitor:
    """Every rank has one, and its methods are collectives. Only the leader has a `log`."""

    def __init__(
        self,
        settings: TrainSettings,
        log: MetricsLog | None,
        meters: Meters,
        pace: Pace,
        validate: Callable[[], Tensor] | None = None,
    ) -> None:
        self._settings, self._log, self._meters, self._pace, self._validate = settings, log, meters, pace, validate
        self._skipped = 0
        self._on_device: list[dict[str, Tensor]] = []
        self._window: list[dict[str, float]] = []
        self._skips_in_a_row = 0
        self._window_start = time.perf_counter()

    def record(self, step: int, numbers: dict[str, Tensor]) -> None:
        """`step` counts the steps that are done."""
        self._on_device.append(numbers)
        gauges.note_progress(step, self._settings.steps)
        is_logged = step % self._settings.log_every == 0 or step == self._settings.steps or self._is_validated(step)
        if is_logged or len(self._on_device) == _MAX_UNCHECKED_STEPS:
            self.check(step)
        if is_logged:
            self._report(step)

    def check(self, step: int) -> None:
        if not self._on_device:
            return
        names = [name for name in self._on_device[0] if not name.startswith("_")]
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

    def _is_validated(self, step: int) -> bool:
        period = self._settings.validate_every or self._settings.checkpoint_every
        return bool(self._validate) and (step % period == 0 or step == self._settings.steps)

    def _report(self, step: int) -> None:
        window, self._window, seconds = self._window, [], time.perf_counter() - self._window_start
        of_this_rank, validation = self._meters.read(seconds), {}
        if self._validate and self._is_validated(step):
            dist.all_reduce(loss := self._validate())
            validation["validation_loss"] = loss.item() / dist.get_world_size()
        self._window_start = time.perf_counter()
        if not self._log:
            return
        pace, seconds_per_step = self._pace, seconds / len(window)
        rate, applied = pace.units_in_a_step / seconds_per_step, [numbers for numbers in window if numbers["applied"]]
        names = [name for name in window[0] if name != "applied"]
        row = {name: fmean(numbers[name] for numbers in applied) if applied else math.nan for name in names} | {
            **validation,
            "learning_rate": self._settings.learning_rate_at(step - 1),
            f"{pace.unit}_per_second": rate,
            "utilisation": 2e9 * pace.gflops_of_step(step - 1) / seconds_per_step / pace.ceiling_flops,
            "seconds_left": (self._settings.steps - step) * seconds_per_step,
        }
        skipped = len(window) - len(applied)
        self._log.write(step, row | {"skipped_steps": skipped, "ranks": dist.get_world_size()} | of_this_rank)
        gauges.show(**row, checkpoint_interval_seconds=self._settings.checkpoint_every * seconds_per_step)
        total = f"{self._settings.steps:,}"
        say(
            f"step {step:>{len(total)},}/{total}  loss {row['loss']:.4f}  grad norm {row['grad_norm']:6.3f}  "
            f"{rate:7,.1f} {pace.unit}/s  MFU {row['utilisation']:3.0%}  {duration(row['seconds_left'])} left"
            + "".join(f"  validation {value:.4f}" for value in validation.values())
            + (f"  ({skipped} non-finite steps skipped)" if skipped else "")
        )
