"""Improved precision and recall (Kynkäänniemi et al., 2019), computed without the full distance matrix."""

import torch
from torch import Tensor

NEIGHBOURS = 3
_ROWS_AT_ONCE = 1024


def precision_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    """Return the fraction of each set that lies in the other set's manifold.

    A manifold is the union of closed balls around the points, each reaching to the point's third-nearest neighbour.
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
    # Take NEIGHBOURS + 1, because each point's nearest neighbour is itself.
    nearest = (
        _squared_distances(rows, points).topk(NEIGHBOURS + 1, largest=False).values
        for rows in points.split(_ROWS_AT_ONCE)
    )
    return torch.cat([distances[:, -1] for distances in nearest])


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return (
        torch.addmm(b.norm(dim=1).square(), a, b.T, alpha=-2).add_(a.norm(dim=1, keepdim=True).square()).clamp_(min=0)
    )
