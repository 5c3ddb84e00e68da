"""Fused operations. Each has a plain PyTorch reference, which also runs on the CPU. `gpu/` has the Triton kernels."""
