"""An objective owns the training loss and its samplers. An auxiliary loss wraps it, and adds terms of its own."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple, TypedDict

from torch import Tensor, nn

from dit.batch import Batch
from dit.components import Component, Extension, built_in, find
from dit.errors import ComponentError
from dit.models.config import ModelConfig
from dit.objectives.guidance import Guidance
from dit.randomness import RowRandom

Terms = dict[str, Tensor]
"""Named scalars. "loss" is minimised, and each is logged unless its name starts with an underscore."""


class GroupOptions(TypedDict, total=False):
    lr_factor: float
    weight_decay: float
    minimum: float


class Loss(Component, nn.Module):
    """Its parameters are trained with the network's, and its buffers are checkpointed.

    Every rank must call the network equally often, and take all random numbers from the batch.
    """

    update_state: Callable[[Terms], None] | None = None
    """If defined, it is called after each step with every term's mean over the global batch, and with `applied`."""

    def __init__(self, config: Any, settings: Any = None) -> None:
        super().__init__()
        self.config, self.settings = config, settings or self.Settings()

    def parameter_groups(self, model: Any) -> dict[nn.Parameter, GroupOptions]:
        """Give options to a few parameters outside the blocks. Those stay float32, and whole on every rank."""
        return {}


class Objective(Loss):
    kind = "objective"
    task: ClassVar[str] = "images"
    network: ClassVar[str] = "dit"
    outputs_per_channel: ClassVar[int] = 1
    validation_term: ClassVar[str] = "loss"

    def forward(self, model: Any, batch: Batch) -> Terms:
        raise NotImplementedError

    def init_weights(self, model: Any) -> None:
        """Change the network's initial weights, before a new run's first step."""


class AuxiliaryLoss(Loss):
    kind = "auxiliary loss"

    def forward(self, objective: Callable[[Any, Batch], Terms], model: Any, batch: Batch) -> Terms:
        """Call `objective(model, batch)`, and return its terms with a changed "loss"."""
        raise NotImplementedError


class Request(NamedTuple):
    steps: int
    random: RowRandom
    """Each sample's own random numbers."""
    labels: Any = None
    guidance: Guidance = Guidance()
    temperature: float = 1.0
    time_shift: float = 1.0


class Sampler(Component):
    kind = "sampler"
    for_objective: ClassVar[str]
    """It also serves that objective's subclasses."""
    aliases: ClassVar[tuple[str, ...]] = ()
    calls_per_step: ClassVar[int] = 1
    max_steps: ClassVar[int | None] = None

    def __init__(self, objective: Any = None, settings: Any = None) -> None:
        self.objective, self.settings = objective, settings or self.Settings()

    def __call__(self, model: Any, noise: Tensor, request: Request) -> Tensor:
        """Turn standard normal noise into latents, or into tokens."""
        raise NotImplementedError


def objective_of(config: ModelConfig) -> type[Objective]:
    objective = find(Objective, config.objective_name, config.components)
    if objective.task != config.task:
        raise ComponentError(f"The objective `{objective.name}` is for {objective.task}, not for {config.task}.")
    return objective


def find_sampler(config: ModelConfig, name: str | None = None, extensions: Iterable[Extension] = ()) -> type[Sampler]:
    """The default is the objective's first. A sampler of `extensions` replaces one of its name in the model's files."""
    files = [*filter(None, (choice.extension for choice in config.components.values())), *extensions]
    known = [*built_in(Sampler), *(each for file in files for each in file.components() if issubclass(each, Sampler))]
    lineage = [vars(each).get("name") for each in objective_of(config).__mro__]
    suitable: dict[str, type[Sampler]] = {}
    for objective in filter(None, lineage):
        own = {each.name: each for each in known if getattr(each, "for_objective", None) == objective}
        suitable |= {name: each for name, each in own.items() if name not in suitable}
    for each in suitable.values():
        if name in (None, each.name, *each.aliases):
            return each
    if not suitable:
        raise ComponentError(
            f'`{config.objective_name}` has no sampler. Add one with `for_objective = "{lineage[0]}"`.'
        )
    raise ComponentError(
        f"There is no {name} sampler for this model, whose objective is {config.objective_name}. "
        f"Set `sampler` to {' or '.join(suitable)}."
    )
