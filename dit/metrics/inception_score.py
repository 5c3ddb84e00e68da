"""The Inception Score, as ADM's evaluator computes it."""

import torch
from torch import Tensor

CHUNK = 5000


def inception_score(logits: Tensor) -> float:
    """Average exp(mean KL(p(y | x) || p(y))) over consecutive chunks. Samples sorted by class score too low."""
    scores = []
    for part in logits.split(CHUNK):
        p = part.double().softmax(dim=1)
        divergence = torch.xlogy(p, p) - torch.xlogy(p, p.mean(dim=0))
        scores.append(divergence.sum(dim=1).mean().exp())
    return torch.stack(scores).mean().item()
