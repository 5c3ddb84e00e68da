"""Improved precision and recall (Kynkäänniemi et al., 2019), without holding all the distances at once."""

import torch
from torch import Tensor

NEIGHBOURS = 3
_ROWS_AT_ONCE = 1024


def precision_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    """The share of each set that lies in the other's manifold.

    A manifold is the union of balls that reach from each point to its third-nearest neighbour, boundary included.
    """
    generated_radii, real_radii = _radii(generated), _radii(real)
    precise = 0
    recalled = torch.zeros(len(real), dtype=torch.bool, device=real.device)
    for rows, radii in zip(generated.split(_ROWS_AT_ONCE), generated_radii.split(_ROWS_AT_ONCE), strict=True):
        distances = _squared_distances(rows, real)
        precise += int((distances <= real_radii).any(dim=1).sum())
        recalled |= (distances <= radii[:, None]).any(dim=0)
    return precise / len(generated), int(recalled.sum()) / len(real)


def _radii(points: Tensor) -> Tensor:
    # One more than NEIGHBOURS, because the nearest point is the point itself.
    nearest = (
        _squared_distances(rows, points).topk(NEIGHBOURS + 1, largest=False).values
        for rows in points.split(_ROWS_AT_ONCE)
    )
    return torch.cat([distances[:, -1] for distances in nearest])


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (
        torch.addmm(b.norm(dim=1).square(), a, b.T, alpha=-2).add_(a.norm(dim=1, keepdim=True).square()).clamp_(min=0)
    )
