"""Builds each kernel for an H100 at the real sizes, which needs no GPU, and prints what it takes of one."""

import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from dit.kernels.gpu import activation, group_norm, query_key, residual_norm, vocabulary

H100 = GPUTarget("cuda", 90, 32)


def build_in_place_of_running(kernel, *arguments, grid, warmup, **named):
    backend = make_backend(H100)
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **named)
    options, *source = kernel._pack_args(backend, named, *bound)
    with tempfile.NamedTemporaryFile() as file:
        file.write(triton.compile(ASTSource(kernel, *source), H100, options.__dict__).asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    print(f"{kernel.module}.{kernel.__name__}: {options.num_warps} warps, {registers} registers")
    assert stack == "0"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(*shape, dtype=dtype)


JITFunction.run = build_in_place_of_running
h, each, gain = empty(2, 256, 1152), empty(2, 1, 1152), empty(1152)
residual_norm.forward(h, None, None, None, each, each, 1e-6, True, True, False)
residual_norm.forward(h, h, each, gain, each, each, 1e-6, False, True, True)
residual_norm.backward(empty(0), h, h, None, None, gain, each, 1e-6, False)
residual_norm.backward(h, h, h, h, each, None, each, 1e-6, True)
for gated, width in ((False, 4608), (True, 3072)):
    u, bias = empty(2, 256, width * (1 + gated)), empty(width * (1 + gated))
    activation.forward(u, bias, gated, gated, not gated)
    activation.backward(empty(2, 256, width), u, bias, gated)
given = (empty(2, 256, 3456), empty(2, 72), empty(2, 256, 36, dtype=torch.float32))
query_key.backward(*query_key.forward(*given, 16), *given)
logits = empty(2, 151_936)
vocabulary.softmax(logits, 0.9)
vocabulary.softmax_and_entropy(logits)
vocabulary.grad_and_surprisal(logits, empty(2, dtype=torch.int64))
x, channel = empty(1, 128, 256, 256, dtype=torch.float16), empty(128, dtype=torch.float16)
group_norm.added_norm(x, channel, x, channel, channel, 32, 1e-6)
group_norm.added_norm(x, channel, None, channel, channel, 32, 1e-6)
