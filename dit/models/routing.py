"""Token routing (TREAD), for training: some of each image's tokens skip the middle blocks, and rejoin unchanged."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor, nn

from dit.models.config import Routing
from dit.randomness import RowRandom


class Route(NamedTuple):
    blocks: range
    kept: Tensor
    """(batch, count): the positions that do pass through those blocks, in order."""

    @classmethod
    def draw(cls, routing: Routing, tokens: int, random: RowRandom) -> Self:
        shuffled = random.uniform("route", (tokens,)).argsort(dim=1)
        return cls(routing.blocks, shuffled[:, : routing.kept].sort(dim=1).values)


def through(
    blocks: Sequence[nn.Module], h: Tensor, condition: Tensor, rotation: Tensor | None, route: Route | None
) -> Tensor:
    if route is None:
        for block in blocks:
            h = block(h, condition) if rotation is None else block(h, condition, rotation)
        return h
    start, stop, index = route.blocks.start, route.blocks.stop, route.kept[..., None].expand(-1, -1, h.shape[2])
    h = through(blocks[:start], h, condition, rotation, None)
    own_rotation = None if rotation is None else rotation[:, route.kept[:, None]]  # a token keeps its position
    h = h.scatter(1, index, through(blocks[start:stop], h.gather(1, index), condition, own_rotation, None))
    return through(blocks[stop:], h, condition, rotation, None)
