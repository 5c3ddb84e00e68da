"""GELU(x W^T + b). Without gradients on a GPU, the activation is folded into the matrix product."""

import torch
from torch import Tensor
from torch.nn import functional as F


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    fuse = x.is_cuda and x.dtype == torch.bfloat16 and not torch.is_grad_enabled()
    return (fused if fuse else plain)(x, weight, bias)


def plain(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


# A custom op, or the compiler would take the product and the activation apart again.
fused = torch.library.custom_op("dit::linear_gelu", plain, mutates_args=())
fused.register_fake(plain)


@fused.register_kernel("cuda")
def _cublas_epilogue(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # On CUDA this is the tanh form of GELU; on the CPU the same call would give the erf form.
    return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])
