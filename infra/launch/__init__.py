"""Running jobs: on this machine, under Slurm or on Ray. A job is one gang of ranks, or independent pieces."""

import atexit
import gc
import os
import sys


def _skip_the_last_collection() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # its bindings would list all that is frozen as leaked, and have no switch for that
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


# Every command and every rank imports this before PyTorch. Full collections over the libraries' million objects would
# take a third of its start and of its exit, and find nothing. Young cycles are collected as usual.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(_skip_the_last_collection)  # registered first, it runs after the libraries' own handlers
