"""The settings of the fast path, which all stages that run a network share."""

from pipeline.settings.base import Settings


class ExecutionSettings(Settings):
    compile: bool | None = None
    """Use torch.compile. Default: on a GPU, and on a CPU for long work."""
    kernels: bool | None = None
    """On a GPU, use our Triton kernels. Default: when compiling, if they pass the self-check and are faster."""
    self_check: bool = True
    """On a GPU, first compare kernels, graphs and compiled code with plain PyTorch, and do without what fails."""
