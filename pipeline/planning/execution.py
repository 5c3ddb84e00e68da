"""How a stage will be computed on the machines at hand."""

from dataclasses import replace
from functools import partial

from dit.execution import Execution, Precision
from dit.kernels import fp8
from dit.models import counting
from dit.training import TrainSpec, blank_batch, parameter_groups, training_loss
from infra.devices import Hardware
from infra.engine import memory
from infra.errors import UserError
from infra.launch.jobs import Machines
from infra.telemetry import wandb
from infra.telemetry.terminal import say
from pipeline.planning.costs import Cost, counted_once
from pipeline.settings.execution import ExecutionSettings
from pipeline.settings.training import TrainSettings

_USUAL_STEPS = 2000
LONG_ON_A_CPU = 100_000
"""Gflops of work, some ten minutes on two cores, over which compiling repays its minute."""


def choose_precision(requested: Precision | None, hardware: Hardware) -> Precision:
    return requested or ("bf16" if hardware.has_fast_bf16 else "fp32")


def check_precision(precision: Precision | None, width: int, hardware: Hardware) -> None:
    if precision == "fp8" and not hardware.runs_fp8:
        raise UserError("fp8 needs a GPU of compute capability 8.9 or later, such as an H100. Use --precision bf16.")
    if precision == "fp8" and width % fp8.ALIGNMENT:
        raise UserError(f"fp8 needs a width that is a multiple of {fp8.ALIGNMENT}, not {width}. Use --precision bf16.")


def choose_fast_path(settings: ExecutionSettings, hardware: Hardware, gflops: float = 0) -> Execution:
    """Choose what to try first. `gflops` is the work in all, and matters only on a CPU."""
    on_gpu, missing = hardware.kind == "cuda", hardware.missing_for_compile
    if missing and (settings.compile or (settings.kernels and on_gpu)):
        raise UserError(
            f"Compiling needs {missing}. Install them, or turn compiling off, which is slower: "
            "--no-compile and no --kernels, or `compile: false` in the recipe or site file."
        )
    if missing and on_gpu and settings.compile is None:
        say(f"Warning: compiling needs {missing}. Without them, this will be slower.")
    compile = (on_gpu or gflops > LONG_ON_A_CPU) and not missing if settings.compile is None else settings.compile
    kernels = compile and settings.self_check if settings.kernels is None else settings.kernels
    return Execution(kernels=kernels and on_gpu, compile=compile)


def plan_training(settings: TrainSettings, spec: TrainSpec, machines: Machines) -> tuple[TrainSettings, Execution]:
    """Fill in every default that depends on the machine."""
    if settings.wandb:
        wandb.check_installed()
    ranks, hardware = machines
    rank_batch, remainder = divmod(settings.global_batch, ranks)
    if remainder:
        raise UserError(
            f"The global batch, {settings.global_batch}, does not divide among {ranks} ranks. "
            "Change --global-batch, --nodes or --ranks-per-node."
        )
    precision = choose_precision(settings.precision, hardware)
    check_precision(precision, spec.config.width, hardware)
    # The length of the run must not decide, or one that is extended would round differently from then on.
    gflops = Cost.of(spec.config, settings).training_gflops(settings, _USUAL_STEPS)
    checkpointing = settings.activation_checkpointing
    execution = replace(
        choose_fast_path(settings, hardware, gflops),
        precision=precision,
        zero=settings.zero,
        activation_checkpointing=checkpointing,
        # ZeRO-3 moves the weights, and a graph's buffers would undo what checkpointing saves.
        cuda_graphs=settings.cuda_graphs and hardware.kind == "cuda" and settings.zero < 3 and not checkpointing,
    )
    state, example = memory_needs(spec, settings, execution, ranks)
    fitting = memory.fitting_micro_batch(rank_batch, example, memory.activation_budget(hardware, state))
    if rank_batch % (micro_batch := settings.micro_batch or fitting):
        raise UserError(
            f"The micro-batch, {micro_batch}, does not divide the {rank_batch} examples that each rank takes of the "
            f"global batch of {settings.global_batch}. Choose a divisor, or leave --micro-batch out."
        )
    chosen = {"precision": precision, "micro_batch": micro_batch} | execution.fast_path
    execution = replace(execution, micro_batch=micro_batch, accumulation=rank_batch // micro_batch)
    return settings.model_copy(update=chosen), execution


def memory_needs(spec: TrainSpec, settings: TrainSettings, execution: Execution, ranks: int) -> tuple[float, int]:
    """Estimate the bytes that a rank holds whatever its batch, and those for each example in a pass."""

    def count() -> tuple[int, int, int]:
        """Running the loss on `meta` also shows most mistakes in an extension, before any job is queued."""
        model = counting.on_meta(spec.build)
        model.cast_weights(execution.dtype, parameter_groups(model))
        loss = partial(training_loss, model, blank_batch(model, 1, settings.global_batch).to("meta"))
        values = counting.activations(model, loss, checkpointing=execution.activation_checkpointing)
        return values, sum(weight.numel() for weight in model.parameters()), model.workspace_bytes()

    values, parameters, workspace = counted_once(count, spec, execution.precision)
    state = memory.state_bytes(parameters, ranks, execution.zero, execution.dtype, settings.averages) + workspace
    return state, values * execution.dtype.itemsize
