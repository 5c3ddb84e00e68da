"""What the stages that run a network share."""

from typing import Literal

from pipeline.settings.base import Settings

Precision = Literal["fp32", "bf16", "fp8"]


class Tuned(Settings):
    compile: bool | None = None
    """Use torch.compile. Default: on a GPU, and on a CPU for long work."""
    kernels: bool = False
    """On a GPU, use our Triton kernels. Run `make test-gpu` first."""
