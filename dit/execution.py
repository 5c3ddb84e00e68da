"""How a network is computed. ParameterGroup from fp8, none of it changes the result by more than rounding."""

from typing import NamedTuple


class Tuning(NamedTuple):
    compile: bool = False
    kernels: bool = False
    """Use the Triton kernels in place of their plain definitions."""
    fp8: bool = False
    """For the four large matrix products of each block."""


class Tunable:
    """A module that `Transformer.tune` reaches."""

    tuning = Tuning()


Execution = Tuning
