"""How a step will be computed on the machines at hand."""

from dit.models.langdit_config import LangDiTConfig
from dit.models.logits import LOGITS_AT_ONCE
from infra.engine import memory
from infra.engine.zero import Execution
from infra.errors import UserError
from infra.launch.jobs import Machines
from infra.telemetry import wandb
from pipeline.planning.costs import Config, training_gflops
from pipeline.planning.execution import DTYPES, check_precision, choose_path, choose_precision
from pipeline.settings.training import TrainSettings

_BYTES_PER_LOGIT = 16
_USUAL_STEPS = 2000


def plan_execution(settings: TrainSettings, config: Config, machines: Machines) -> tuple[TrainSettings, Execution]:
    """The settings with every default that depends on the machine filled in, and what the engine needs of them."""
    settings.check_for(config)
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
    check_precision(precision, config.width, hardware)
    dtype = DTYPES[precision]
    state = memory.state_bytes(config.parameters, ranks, settings.zero, dtype)
    budget = memory.activation_budget(hardware, state + _head_bytes(config))
    example_bytes = config.activations * dtype.itemsize
    micro_batch = settings.micro_batch or memory.fitting_micro_batch(rank_batch, example_bytes, budget)
    if rank_batch % micro_batch:
        raise UserError(
            f"The micro-batch, {micro_batch}, does not divide the {rank_batch} examples that each rank takes of the "
            f"global batch of {settings.global_batch}. Choose a divisor, or leave --micro-batch out."
        )
    # Not by `steps`: a run that is extended must go on rounding as it did.
    path = choose_path(settings, hardware, training_gflops(config, settings, _USUAL_STEPS))
    graphs = settings.cuda_graphs and hardware.kind == "cuda" and settings.zero < 3  # ZeRO-3 moves the weights
    chosen = {"precision": precision, "micro_batch": micro_batch} | path._replace(cuda_graphs=graphs)._asdict()
    execution = Execution(settings.zero, dtype, micro_batch, rank_batch // micro_batch, path.compile, graphs)
    return settings.model_copy(update=chosen), execution


def _head_bytes(config: Config) -> int:
    """On a GPU: a chunk of logits, and the float32 copies of the codebook and of the head's gradient."""
    if not isinstance(config, LangDiTConfig):
        return 0
    return _BYTES_PER_LOGIT * (LOGITS_AT_ONCE["cuda"] + config.vocabulary * (config.width + config.code_width))
