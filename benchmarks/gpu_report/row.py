"""One row of the benchmarks, as a program of its own. Its order is a pickle, and the row is written beside that."""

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
