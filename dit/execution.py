"""How a step is computed. Apart from the precision, none of it changes the result by more than rounding."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    import torch

Precision = Literal["fp32", "bf16", "fp8"]
_FAST_PATH = {"kernels": "kernels", "cuda_graphs": "CUDA graphs", "compile": "compiling"}


@dataclass(frozen=True, kw_only=True)
class Execution:
    precision: Precision = "fp32"
    """fp8 is bf16, with the four large matmuls of each block in fp8."""
    kernels: bool = False
    """Use the Triton kernels in place of their plain definitions."""
    cuda_graphs: bool = False
    compile: bool = False
    zero: int = 1
    micro_batch: int = 1
    accumulation: int = 1
    activation_checkpointing: bool = False

    @property
    def fp8(self) -> bool:
        return self.precision == "fp8"

    @property
    def dtype(self) -> "torch.dtype":
        """The type of the working weights and the activations."""
        import torch

        return torch.float32 if self.precision == "fp32" else torch.bfloat16

    @property
    def fast_path(self) -> dict[str, bool]:
        """The switches that make it faster than plain PyTorch, in the order in which each is given up."""
        return {name: getattr(self, name) for name in _FAST_PATH}

    @property
    def is_plain(self) -> bool:
        return not any(self.fast_path.values())

    def plain(self) -> Self:
        return replace(self, kernels=False, cuda_graphs=False, compile=False)

    def step_down(self) -> Self:
        return replace(self, **{next(name for name in _FAST_PATH if getattr(self, name)): False})  # type: ignore[arg-type]

    def __str__(self) -> str:
        used = [title for name, title in _FAST_PATH.items() if getattr(self, name)]
        return " and ".join(filter(None, [", ".join(used[:-1]), *used[-1:]])) or "the plain path"


class HasExecution:
    """`Transformer.set_execution` reaches the modules that derive from this."""

    execution = Execution()
