"""Fused operations. Each has one plain PyTorch definition, which is also its CPU path; `gpu/` has the Triton code."""
