"""The Triton kernels. They compute in float32 and use no atomics, so their results are bitwise deterministic."""
