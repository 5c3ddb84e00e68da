"""CUDA graphs over the blocks: a block's dozens of kernel launches become one."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from infra.engine.flat import FlatBlock


@contextmanager
def captured_afterwards(blocks: Sequence[FlatBlock]) -> Iterator[None]:
    """Note what each block is called with during the body, then capture it for such inputs.

    Enter this only after `deepspeed.initialize`, which moves the weights: a graph reads them by address.
    """
    for block in blocks:
        block.run = block.run_without_gradients
    gc.collect()  # earlier graphs lie in cycles, and hold all their activations
    torch.cuda.empty_cache()
    examples: dict[torch.nn.Module, tuple[Tensor, ...]] = {}

    def note(block: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if torch.is_grad_enabled():
            examples[block] = tuple(x.detach().clone().requires_grad_(x.requires_grad) for x in inputs)

    hooks = [block.register_forward_pre_hook(note) for block in blocks]
    yield
    for hook in hooks:
        hook.remove()
    # Detached, the weights keep their address but lose ZeRO's hooks, which must not run inside a capture.
    arguments = tuple((block.flat.detach().requires_grad_(), *examples[block]) for block in blocks)
    functions = tuple(block.run for block in blocks)
    # A block may ignore one of its inputs, and a capture would otherwise refuse that.
    graphed = torch.cuda.make_graphed_callables(functions, arguments, allow_unused_input=True)
    for block, run in zip(blocks, graphed, strict=True):
        block.run = run
