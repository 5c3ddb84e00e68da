"""Two ways for most of an image's tokens to skip the middle blocks in training: TREAD's routing, and SPRINT."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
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

    def gather(self, tokens: Tensor) -> Tensor:
        return tokens.gather(1, self._index(tokens))

    def scatter(self, kept: Tensor, into: Tensor) -> Tensor:
        return into.scatter(1, self._index(kept), kept)

    def _index(self, tokens: Tensor) -> Tensor:
        return self.kept[..., None].expand(-1, -1, tokens.shape[2])


class Stream(NamedTuple):
    """What passes from block to block."""

    h: Tensor
    condition: Tensor
    first_values: Tensor | None = None
    rotation: Tensor | None = None

    def through(self, blocks: Sequence[nn.Module]) -> Self:
        for block in blocks:
            output = block(*(x for x in self if x is not None))
            h, first_values = output if isinstance(output, tuple) else (output, self.first_values)
            self = self._replace(h=h, first_values=first_values)
        return self

    def kept_by(self, route: Route) -> Self:
        """A token keeps its rotary position, and its values from the first block."""
        return self._replace(
            h=route.gather(self.h),
            first_values=None if self.first_values is None else route.gather(self.first_values),
            rotation=None if self.rotation is None else self.rotation[:, route.kept[:, None]],
        )


def tread(blocks: Sequence[nn.Module], stream: Stream, route: Route) -> Stream:
    """The tokens that skip the middle rejoin unchanged."""
    start, stop = route.blocks.start, route.blocks.stop
    stream = stream.through(blocks[:start])
    deep = stream.kept_by(route).through(blocks[start:stop]).h
    return stream._replace(h=route.scatter(deep, stream.h)).through(blocks[stop:])


class Sprint(nn.Module):
    """The last blocks get h = W [f ; g] + b, where f enters the middle and g leaves it.

    Wherever the middle has no result, g is one learned mask vector.
    """

    def __init__(self, width: int, middle: range) -> None:
        super().__init__()
        self.middle, self.mask, self.fusion = middle, nn.Parameter(torch.zeros(width)), nn.Linear(2 * width, width)

    def forward(
        self, blocks: Sequence[nn.Module], stream: Stream, route: Route | None, path_drop: Tensor | bool
    ) -> Stream:
        """`path_drop` masks the whole middle for some rows. If it is True, the middle is not even computed."""
        start, stop = self.middle.start, self.middle.stop
        stream = stream.through(blocks[:start])
        g = mask = self.mask.expand_as(stream.h)
        if path_drop is not True:
            deep = (stream.kept_by(route) if route else stream).through(blocks[start:stop]).h
            g = route.scatter(deep, mask) if route else deep
        if isinstance(path_drop, Tensor):
            g = torch.where(path_drop[:, None, None], mask, g)
        return stream._replace(h=self.fusion(torch.cat([stream.h, g], dim=2))).through(blocks[stop:])
