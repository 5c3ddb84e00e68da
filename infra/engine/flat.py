"""A model as ZeRO should see it: a flat parameter for each block and each large table, and one for the rest.

ZeRO runs Python for every parameter in every backward pass while the GPU waits, so it gets 29 tensors for DiT-XL/2
and not 290. The model stays a plain module. All that is asked of it is `blocks`, a ModuleList of modules that take
and return tensors. Those that are alike share their compiled code.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from infra.errors import UserError

_ALIGNMENT = 64  # values; matmuls are slower on weights that start at odd addresses


class Execution(Protocol):
    """What the engine reads of the record that says how a step is computed."""

    @property
    def zero(self) -> int: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def micro_batch(self) -> int: ...
    @property
    def accumulation(self) -> int: ...
    @property
    def compile(self) -> bool: ...
    @property
    def cuda_graphs(self) -> bool: ...
    @property
    def activation_checkpointing(self) -> bool: ...


class Layout:
    """Where each named tensor lies in a flat one."""

    def __init__(self, tensors: Mapping[str, Tensor], ranks: int) -> None:
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.sizes = [tensor.numel() for tensor in tensors.values()]
        self.gaps = [-size % _ALIGNMENT for size in self.sizes]
        self.gaps[-1] += -(sum(self.sizes) + sum(self.gaps)) % (_ALIGNMENT * ranks)  # ZeRO-3 needs equal shards
        # One split, not a slice for each tensor: its backward pass is a single concatenation.
        self.cuts = [length for pair in zip(self.sizes, self.gaps, strict=True) for length in pair if length]
        self.is_tensor = [kind for gap in self.gaps for kind in ((True, False) if gap else (True,))]
        self.is_bare = len(self.cuts) == 1
        """A lone tensor keeps its shape, as autograd would leave a view's backward pass to the very end."""

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        if self.is_bare:
            return {name: flat if flat.shape == shape else flat.view(shape) for name, shape in self.shapes.items()}
        parts = [part for part, keep in zip(flat.split(self.cuts), self.is_tensor, strict=True) if keep]
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def join(self, tensors: Mapping[str, Tensor], prefix: str = "") -> Tensor:
        flat = torch.zeros(next(iter(self.shapes.values())) if self.is_bare else sum(self.cuts))
        for name, part in self.split(flat).items():
            part.copy_(tensors[prefix + name].detach())
        return flat


class FlatBlock(nn.Module):
    """Owns one block's weights. It is entered through `__call__`, which is where ZeRO-3 gathers them."""

    def __init__(self, skeleton: nn.Module, layout: Layout, flat: Tensor, execution: Execution) -> None:
        super().__init__()
        unwrapped = _OwnForward(skeleton)

        def run(flat: Tensor, *inputs: Tensor) -> Tensor:
            weights = {f"block.{name}": weight for name, weight in layout.split(flat).items()}
            return functional_call(unwrapped, weights, inputs, tie_weights=False)

        # The block stays in its model, where a loss can see its layers and its mode. Only its calls come here.
        skeleton.forward = self.__call__
        self.is_training = lambda: skeleton.training

        self.flat, self.layout = nn.Parameter(flat), layout
        self.run_without_graph = torch.compile(run, fullgraph=True, dynamic=False) if execution.compile else run
        self.run: Callable[..., Any] = self.run_without_graph
        """A CUDA graph replaces only `run`."""
        self.gathered_per_pass, self.checkpointed = execution.zero == 3, execution.activation_checkpointing

    def forward(self, *inputs: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.run_without_graph(self.flat.view(-1), *inputs)
        if self.checkpointed:  # The weights are looked up anew, as ZeRO-3 gathers them again for the backward pass.
            return checkpoint(lambda *x: self.run(self.flat.view(-1), *x), *inputs, use_reentrant=False)
        with self._save_weights_by_position() if self.gathered_per_pass else nullcontext():
            # As a view it looks to the compiler like the plain tensor that graph capture passes: one compilation.
            return (self.run if self.is_training() else self.run_without_graph)(self.flat.view(-1), *inputs)

    def _save_weights_by_position(self) -> AbstractContextManager:
        """Views that autograd saves would keep every gathered block alive, although ZeRO-3 has released it."""
        storage = self.flat.untyped_storage().data_ptr()
        start = self.flat.storage_offset()

        def pack(saved: Tensor) -> Any:
            if saved.untyped_storage().data_ptr() != storage:
                return saved.detach()
            return saved.shape, saved.stride(), saved.storage_offset() - start

        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            shape, stride, offset = saved
            return self.flat.detach().as_strided(shape, stride, self.flat.storage_offset() + offset)

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


class FlatModel(nn.Module):
    """Holds a copy of the weights of `model`. Those named `replicated` stay float32 tensors that ZeRO never sees."""

    def __init__(
        self, model: nn.Module, replicated: Collection[str], device: torch.device, ranks: int, execution: Execution
    ) -> None:
        super().__init__()
        weights = _trainable(model)
        skeleton: Any = _without_weights(model).train()
        self.frozen = {name: x.detach() for name, x in model.named_parameters() if name not in weights}
        self.saved_buffers = {
            name: (skeleton.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name in model.state_dict().keys() - weights.keys() - self.frozen.keys()
        }
        """By name, the module and the attribute of each persistent buffer."""
        self.replicated = {x: weights.pop(x).detach().to(device, copy=True).requires_grad_() for x in replicated}
        shards = ranks if execution.zero == 3 else 1
        self.end_layouts = [Layout(group, shards) for group in _outside_blocks(weights)]
        for number, layout in enumerate(self.end_layouts):  # In a ParameterList, ZeRO-3 would not gather them.
            self.register_parameter(f"end{number}", nn.Parameter(layout.join(weights)))
        self.blocks: Any = nn.ModuleList()
        for i, block in enumerate(skeleton.blocks):
            layout = Layout(_trainable(block), shards)
            self.blocks.append(FlatBlock(block, layout, layout.join(weights, f"blocks.{i}."), execution))
        for weight in map(skeleton.get_parameter, self.frozen):
            weight.data = weight.to(device, execution.dtype)
        for module in skeleton.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        # In a tuple it stays unregistered, so DeepSpeed neither counts its weights nor casts its buffers.
        self.unregistered = (_Applier(skeleton),)

    @property
    def ends(self) -> list[nn.Parameter]:
        """The flat parameters outside the blocks."""
        return [getattr(self, f"end{number}") for number in range(len(self.end_layouts))]

    def buffers_by_name(self) -> dict[str, Tensor]:
        return {name: getattr(*place) for name, place in self.saved_buffers.items()}

    def forward(self, function: Callable[[Any], Any]) -> Any:
        """Call `function` on the model. Its weights exist only meanwhile, so a loss that reads them must be inside."""
        applier = self.unregistered[0]
        weights = dict(self.replicated)
        for flat, layout in zip(self.ends, self.end_layouts, strict=True):
            weights |= layout.split(flat)
        return functional_call(
            applier, {f"model.{name}": w for name, w in weights.items()}, function, tie_weights=False
        )

    def train(self, mode: bool = True) -> Self:
        self.unregistered[0].train(mode)
        return super().train(mode)

    def flats(self) -> Iterator[tuple[nn.Parameter, Layout, str]]:
        """Yield each flat parameter, with its layout and the prefix that gives its tensors their names in the model."""
        yield from ((flat, layout, "") for flat, layout in zip(self.ends, self.end_layouts, strict=True))
        for i, block in enumerate(self.blocks):
            yield block.flat, block.layout, f"blocks.{i}."


class _OwnForward(nn.Module):
    """Runs the forward pass of a block's class, as the instance's `forward` leads back to its FlatBlock."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, *inputs: Tensor) -> Tensor:
        return type(self.block).forward(self.block, *inputs)


class _Applier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any], Any]) -> Any:
        return function(self.model)


def _outside_blocks(weights: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """A tensor that is larger than a block stands alone, so that a head's gradient need not wait for an embedding's."""
    block = sum(x.numel() for name, x in weights.items() if name.startswith("blocks.0."))
    outside = {name: x for name, x in weights.items() if not name.startswith("blocks.")}
    small = {name: x for name, x in outside.items() if x.numel() <= block}
    return [small] * bool(small) + [{name: x} for name, x in outside.items() if name not in small]


def _trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    weights = dict(module.named_parameters())
    if tied := [name for name, _ in module.named_parameters(remove_duplicate=False) if name not in weights]:
        raise UserError(f"{tied[0]} is tied to another parameter, which the engine cannot train. Keep it in one place.")
    if not any(weight.requires_grad for weight in weights.values()):
        raise UserError(f"{type(module).__name__} has no parameter to train. Every block needs at least one.")
    return {name: weight for name, weight in weights.items() if weight.requires_grad}


def _without_weights(model: nn.Module) -> nn.Module:
    stand_ins = {id(weight): nn.Parameter(weight.detach().to("meta")) for weight in _trainable(model).values()}
    return copy.deepcopy(model, memo=stand_ins)
