"""Running jobs: on this machine, under Slurm or on Ray. A job is one gang of ranks, or independent pieces."""

import atexit
import gc

# Every command and every rank imports this before PyTorch. Full collections over the libraries' million objects would
# take a third of its start and of its exit, and find nothing. Young cycles are collected as usual.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(gc.freeze)
