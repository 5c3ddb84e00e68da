"""Fused operations, each with a plain PyTorch definition that is also its CPU path."""
