"""CUDA graphs over the blocks: a block's dozens of kernel launches become one."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from infra.engine.flat import FlatBlock
from infra.errors import FastPathFailed


class BlockGraphs:
    """A graph has one set of buffers, and shares its memory with the others on the promise of a fixed order.

    So in each forward pass a block is replayed at most once, in the order and with the shapes of the capture.
    Any other call, such as those of a loss that runs the model twice, goes without a graph.
    """

    def __init__(self, blocks: Sequence[FlatBlock]) -> None:
        self._blocks = blocks
        self._next = 0

    def begin_pass(self) -> None:
        self._next = 0

    @contextmanager
    def captured_afterwards(self) -> Iterator[None]:
        """Note what each block is first called with during the body, then capture it for such inputs.

        Enter this only after `deepspeed.initialize`, which moves the weights: a graph reads them by address.
        """
        for block in self._blocks:
            block.run = block.run_without_graph
        gc.collect()  # earlier graphs lie in cycles, and hold all their activations
        torch.cuda.empty_cache()
        examples: dict[FlatBlock, tuple[Tensor, ...]] = {}

        def note(block: FlatBlock, inputs: tuple[Tensor, ...]) -> None:
            if torch.is_grad_enabled() and block not in examples:
                examples[block] = tuple(x.detach().clone().requires_grad_(x.requires_grad) for x in inputs)

        hooks = [block.register_forward_pre_hook(note) for block in self._blocks]
        yield
        for hook in hooks:
            hook.remove()
        # Detached, the weights keep their address but lose ZeRO's hooks, which must not run inside a capture.
        arguments = tuple(
            (block.flat.detach().view(-1).requires_grad_(), *inputs) for block, inputs in examples.items()
        )
        try:
            # A block may ignore one of its inputs, and a capture would otherwise refuse that.
            graphs = torch.cuda.make_graphed_callables(
                tuple(block.run for block in examples), arguments, allow_unused_input=True
            )
        except RuntimeError as error:
            raise FastPathFailed(f"capturing the CUDA graphs failed: {error}") from error
        for position, (block, graph, captured) in enumerate(zip(examples, graphs, arguments, strict=True)):
            block.run = partial(self._call, position, _signature(captured), graph, block.run_without_graph)

    def _call(
        self, position: int, signature: list, graph: Callable, without_graph: Callable, *inputs: Tensor
    ) -> Tensor:
        if position < self._next or _signature(inputs) != signature:
            return without_graph(*inputs)
        self._next = position + 1
        return graph(*inputs)


def _signature(inputs: Sequence[Tensor]) -> list:
    return [(x.shape, x.dtype, x.requires_grad) for x in inputs]
