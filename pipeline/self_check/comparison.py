"""Whether a path's results are plain PyTorch's, and how long it takes."""

import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from infra.devices import synchronize
from infra.errors import FastPathFailed, Fault

_TIMES_THE_ROUNDING = 3
_SHARE_OF_THE_NORM = 0.01
_SHARE_OF_A_TYPICAL_VALUE = 1e-4  # for a tensor that is zero but for rounding, as a key's bias has no gradient
_FEWEST_VALUES = 16
_MOST_ROUNDING = 0.5


class Reference:
    """Plain PyTorch's results in float32, and in the precision of the work, which shows what rounding alone does.

    Each tensor is judged by itself. Adam gives a small gradient as long a step as a large one, so a wrong one matters
    although it vanishes in the norm of the whole.
    """

    def __init__(self, exact: Mapping[str, Tensor], rounded: Mapping[str, Tensor]) -> None:
        self._exact = _pooled(exact)
        self._norms = {name: x.norm().item() for name, x in self._exact.items()}
        rounding = self._errors(rounded)
        whole, whole_rounding = (torch.tensor(list(each.values())).norm().item() for each in (self._norms, rounding))
        if not whole_rounding <= _MOST_ROUNDING * whole:
            raise Fault(
                f"In this precision, plain PyTorch itself is {whole_rounding / whole:.0%} from float32 on this GPU. "
                "Choose another --precision, or have the GPU checked."
            )
        typical = whole / sum(map(torch.numel, self._exact.values())) ** 0.5
        self._allowed = {
            name: _TIMES_THE_ROUNDING * rounding[name]
            + _SHARE_OF_THE_NORM * self._norms[name]
            + _SHARE_OF_A_TYPICAL_VALUE * typical * x.numel() ** 0.5
            for name, x in self._exact.items()
        }

    def check(self, actual: Mapping[str, Tensor], what: str) -> None:
        """`what` has a place, {}, for the name of the tensor."""
        errors = self._errors(actual)
        if wrong := [name for name, error in errors.items() if not error <= self._allowed[name]]:  # NaN is wrong too
            name = max(wrong, key=lambda name: errors[name] / self._allowed[name])
            error, allowed = (x[name] / max(self._norms[name], 1e-30) for x in (errors, self._allowed))
            raise FastPathFailed(
                f"{what.format(name)} is {error:.1%} from plain PyTorch's, where {allowed:.1%} is allowed"
            )

    def _errors(self, actual: Mapping[str, Tensor]) -> dict[str, float]:
        return {name: (x - self._exact[name]).norm().item() for name, x in _pooled(actual).items()}


def _pooled(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The rounding of a few values may be next to nothing by chance, so the smallest tensors count as one."""
    flat = {name: tensors[name].detach().float().cpu().flatten() for name in sorted(tensors)}
    small = [flat.pop(name) for name, x in list(flat.items()) if len(x) < _FEWEST_VALUES]
    return flat | ({"the scalars": torch.cat(small)} if small else {})


def fastest(work: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    seconds = []
    for _ in range(repeats):
        synchronize(device)
        start = time.perf_counter()
        work()
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return min(seconds)
