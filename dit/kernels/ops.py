"""Register the Triton kernels as custom ops, which are opaque to torch.compile."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch


def triton_op(outputs: Callable) -> Any:
    """Make a custom op that runs the function with the same module name and function name under `gpu/`.

    `outputs` is only the op's schema and fake (meta) implementation, so the plain PyTorch reference can be used.
    """
    module, name = outputs.__module__.rpartition(".")[2], outputs.__name__.lstrip("_")

    def run(*arguments: Any) -> Any:
        return getattr(import_module(f"dit.kernels.gpu.{module}"), name)(*arguments)  # lazy: CPU builds lack Triton

    schema = torch.library.infer_schema(outputs, mutates_args=())
    op = torch.library.custom_op(f"dit::{module}_{name}", run, mutates_args=(), schema=schema)
    op.register_fake(outputs)
    return op
