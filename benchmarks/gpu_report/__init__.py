"""`make gpu-report`: the GPU tests and the main benchmarks, in one Markdown file."""
