"""Arithmetic, parameters and activations are counted by running the network on `meta`, where it takes no memory."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from dit.errors import ComponentError
from dit.models.building import build
from dit.models.config import ModelConfig, Routing

_counting = threading.RLock()  # The counter hooks every module of the process.


def on_meta[Module: nn.Module](make: Callable[[], Module]) -> Module:
    with _counting, torch.device("meta"):
        return make().to("meta")


@cache
def parameters(config: ModelConfig) -> int:
    return sum(weight.numel() for weight in on_meta(lambda: build(config)).parameters())


@cache
def gflops(config: ModelConfig, routing: Routing | None = None) -> float:
    """Count 10^9 multiply-adds in one example's forward pass, as the paper does: matmuls and convolutions."""
    return gflops_in(lambda: on_meta(lambda: build(config)).example_pass(routing=routing))


def gflops_in(work: Callable[[], object]) -> float:
    with _counting, torch.no_grad(), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops() / 2e9


def activations(model: Any, loss: Callable[[], object], *, checkpointing: bool = False) -> int:
    """Estimate the values that `loss` keeps for the backward pass, from what autograd saves inside the blocks.

    Two blocks more stand for the network's ends, and for the gradients that are being computed.
    """
    calls: list[dict[Any, int]] = []
    inputs, weights = [], {weight.untyped_storage() for weight in model.parameters()}
    saving = torch.autograd.graph.saved_tensors_hooks(lambda saved: note(saved), lambda saved: saved)

    def note(saved: Tensor) -> Tensor:
        if (storage := saved.untyped_storage()) not in weights:
            calls[-1][storage] = storage.nbytes() // saved.element_size()
        return saved

    def enter(block: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        calls.append({})
        inputs.append(arguments[0].numel() * torch.is_grad_enabled())
        saving.__enter__()

    for block in model.blocks:
        block.register_forward_pre_hook(enter)
        block.register_forward_hook(lambda *_: saving.__exit__(), always_call=True)
    with _counting, torch.enable_grad(), _AsOnADevice():
        loss()
    saved = [sum(call.values()) for call in calls]
    return (sum(inputs) + max(saved) if checkpointing else sum(saved)) + 2 * max(saved)


class _AsOnADevice(TorchFunctionMode):
    """On `meta`, PyTorch keeps the attention scores, which fused kernels never hold, and lets layers mix types."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention and len(args) >= 3:
            return torch.ops.aten._scaled_dot_product_flash_attention(*args[:3])[0]
        if function in (F.linear, F.conv2d) and len(args) >= 2 and args[0].dtype != args[1].dtype:
            raise ComponentError(
                f"A layer with weights of {tuple(args[1].shape)} in {args[1].dtype} is given {args[0].dtype}. "
                "There is no autocast, so convert its input with `.to(layer.weight.dtype)`."
            )
        return function(*args, **kwargs or {})
