"""Custom ops, which the compiler calls and does not look into."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch


def triton_op(outputs: Callable) -> Any:
    """The op that runs the function of the same module and name under `gpu/`.

    `outputs` only gives the op's signature, and its results' shapes and strides. A plain definition may serve.
    """
    module, name = outputs.__module__.rpartition(".")[2], outputs.__name__.lstrip("_")

    def run(*arguments: Any) -> Any:
        return getattr(import_module(f"dit.kernels.gpu.{module}"), name)(*arguments)  # a CPU build has no Triton

    schema = torch.library.infer_schema(outputs, mutates_args=())
    op = torch.library.custom_op(f"dit::{module}_{name}", run, mutates_args=(), schema=schema)
    op.register_fake(outputs)
    return op
