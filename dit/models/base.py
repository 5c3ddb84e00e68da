"""What all networks share."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from dit.components import Component, create, find
from dit.errors import ComponentError
from dit.execution import Execution, HasExecution
from dit.models.blocks import Block, BlockSpec
from dit.models.config import Routing
from dit.randomness import RowRandom


class Transformer(Component, HasExecution, nn.Module):
    """A network is built from its config and settings alone. The engine shards and compiles its `blocks` one by one."""

    kind = "network"
    config: Any
    blocks: nn.ModuleList

    def __init__(self, config: Any, settings: Any = None) -> None:
        super().__init__()
        self.config, self.settings = config, settings or self.Settings()

    def make_blocks(self, default: str, spec: BlockSpec) -> nn.ModuleList:
        config = self.config
        block = find(Block, config.block or default, config.components)
        specs = (spec._replace(index=index, depth=config.depth) for index in range(config.depth))
        return nn.ModuleList(create(block, config.components, own) for own in specs)

    def example_pass(self, **options: Any) -> None:
        """Run one example through the network, so that its arithmetic can be counted."""
        raise NotImplementedError

    def blank_data(self, rows: int) -> dict[str, Tensor]:
        """Return the tensors of a batch that has the real shapes and a finite loss."""
        raise NotImplementedError

    def training_options(self, random: RowRandom, routing: Routing | None) -> dict[str, Any]:
        """Draw the keyword arguments that `forward` gets in training, whichever loss calls it."""
        return {}

    def workspace_bytes(self) -> int:
        """Return what a training step needs on a GPU beyond the weights and the blocks' activations."""
        return 0

    def float32_names(self) -> list[str]:
        """Name the parameters that low precision would harm."""
        return []

    @contextmanager
    def outputs_of(self, block: int) -> Iterator[list[Tensor]]:
        """Collect what a block returns, (batch, token, width), in each call of the network that is made meanwhile."""
        if block >= len(self.blocks):
            raise ComponentError(f"There is no block {block}: this network's run from 0 to {len(self.blocks) - 1}.")
        outputs: list[Tensor] = []

        def collect(module: nn.Module, inputs: tuple, output: Tensor | tuple[Tensor, ...]) -> None:
            outputs.append(output[0] if isinstance(output, tuple) else output)

        with self.blocks[block].register_forward_hook(collect):
            yield outputs

    def set_execution(self, execution: Execution) -> Self:
        """Whoever runs the blocks compiles them. Here `compile` is only for what lies outside them."""
        for module in self.modules():
            if isinstance(module, HasExecution):
                module.execution = execution
        return self

    def cast_weights(self, dtype: torch.dtype, spared: Collection[str] = ()) -> Self:
        """Unlike `.to(dtype)`, this leaves the buffers, `float32_names` and the `spared` parameters in float32."""
        spared = {*spared, *self.float32_names()}
        for name, parameter in self.named_parameters():
            if name not in spared:
                parameter.data = parameter.data.to(dtype)
        return self
