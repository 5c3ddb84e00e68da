"""What a training step sends between ranks."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    """Notes each collective with the bytes of its largest tensor, and each matrix product, in order."""

    def __init__(self) -> None:
        super().__init__()
        self.events: list[tuple[str, int]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__.strip("_").removesuffix("_base")
        if function.namespace == "c10d" or name == "mm":
            self.events.append((name, max(x.nbytes for x in tree_leaves(args) if isinstance(x, Tensor))))
        return function(*args, **kwargs or {})

    def collectives(self, least_bytes: int) -> dict[str, tuple[int, int]]:
        """Return the count and the bytes of each kind of collective."""
        large = [(name, size) for name, size in self.events if name != "mm" and size >= least_bytes]
        counts = Counter(name for name, _ in large)
        return {kind: (count, sum(size for name, size in large if name == kind)) for kind, count in counts.items()}
