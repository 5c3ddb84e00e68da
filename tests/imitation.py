"""A CPU that stands in for a GPU, in the ways that decide whether a result is right."""

from dataclasses import replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from infra.devices import Hardware


def graphed_callables(functions, examples, allow_unused_input=False):
    """As CUDA graphs do, each function has one set of inputs, activations, outputs and gradients for all its calls."""

    def capture(function, static):
        gradient_buffers, output_buffer, activations = [torch.empty_like(x) for x in static], [], []

        @torch.enable_grad()
        def run():
            return tree_leaves(function(*static))

        class Replayed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                assert inputs[0].data_ptr() == static[0].data_ptr()
                for buffer, x in zip(static[1:], inputs[1:], strict=True):
                    buffer.data.copy_(x)
                activations[:] = [output := run()]
                output_buffer[:] = output_buffer or list(map(torch.empty_like, output))
                copies = tuple(buffer.data.copy_(x) for buffer, x in zip(output_buffer, output, strict=True))
                return copies if len(copies) > 1 else copies[0]

            @staticmethod
            def backward(ctx, *upstream):
                output, wanted = activations.pop() if activations else run(), [x for x in static if x.requires_grad]
                found = iter(torch.autograd.grad(output, wanted, upstream, allow_unused=allow_unused_input))
                gradients = [next(found) if x.requires_grad else None for x in static]
                pairs = zip(gradient_buffers, gradients, strict=True)
                return tuple(None if new is None else buffer.copy_(new).detach() for buffer, new in pairs)

        return Replayed.apply

    return tuple(map(capture, functions, examples))


def graphs(patch):
    patch.setattr(torch.cuda, "make_graphed_callables", graphed_callables)


def rounding(patch):
    """Triton's interpreter truncates to bf16, and loses the carry when it rounds to fp8."""
    types = {
        "fp32": (torch.float32, torch.int32),
        "bf16": (torch.bfloat16, torch.int16),
        "fp8e4nv": (torch.float8_e4m3fn, torch.int8),
    }

    def convert(values, source, target, _):
        x = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8)).view(types[source.name][0])
        return x.to(types[target.name][0]).view(types[target.name][1]).numpy().reshape(values.shape)

    patch.setattr("triton.runtime.interpreter._convert_float", convert)


def gpu(patch):
    """Stages plan for a GPU, with all its defaults, and their ranks compute on the CPU."""
    card = replace(Hardware.here(), kind="cuda", memory_bytes=80 * 10**9, has_fast_bf16=True, name="imitation")
    patch.setattr(Hardware, "here", lambda: card)
    graphs(patch)
    rounding(patch)
