"""The Triton kernels. Each computes in float32, and sums without atomics, so its results repeat bit for bit."""
