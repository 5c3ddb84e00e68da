"""The program that srun starts on each node. Its signal handlers are in place before it imports `step`."""

import pickle
import sys
from pathlib import Path

from infra.launch import stop

if __name__ == "__main__":
    with stop.deferred():
        stop.listen()
        file = Path(sys.argv[1])
        sys.exit(pickle.loads(file.read_bytes())(file.parent))
