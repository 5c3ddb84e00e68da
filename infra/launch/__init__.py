"""Runs jobs on this machine, under Slurm or on Ray. A job is one process group, or a set of independent pieces."""

import atexit
import gc
import os
import sys


def _skip_final_gc() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # its bindings would report every frozen object as leaked, and cannot be silenced
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


# Every command and every rank imports this before PyTorch. Full garbage collections over the libraries' million objects
# would take a third of its start and exit times, and find nothing. Young generations are collected as usual.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
atexit.register(_skip_final_gc)  # registered first, so it runs after the libraries' own handlers
