"""`make gpu-report` runs the GPU tests and the main benchmarks, and writes the results to one Markdown file."""
