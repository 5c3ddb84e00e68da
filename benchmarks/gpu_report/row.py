"""Run one benchmark as a separate program. It reads a pickled request, and pickles the result next to it."""

import pickle
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.__main__ import COMPARED

if __name__ == "__main__":
    order = Path(sys.argv[1])
    name, case = pickle.loads(order.read_bytes())
    with TemporaryDirectory(dir=order.parent) as scratch:
        order.with_suffix(".row").write_bytes(pickle.dumps(next(COMPARED[name](case, Path(scratch)))))
