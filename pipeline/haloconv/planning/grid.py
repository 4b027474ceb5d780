"""Numbers the blocks of an array, and derives any one of them on demand."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from haloconv_workers.core.region import Region, Shape, ceil_div


class BlockGrid(NamedTuple):
    """The blocks of one pass. They are numbered brick by brick, so that consecutive blocks lie close together::

        0  3  6  9 | 12 15      Two bricks of up to 3 x 4 blocks. Within a brick, the axis on which it is longest
        1  4  7 10 | 13 16      varies slowest: a worker then needs to keep only one thin layer of decoded chunks.
        2  5  8 11 | 14 17

    Ledgers hold these numbers, so the order must not change.
    """

    shape: Shape
    block: Shape
    brick: Shape
    """The shape of a brick, in blocks."""

    @property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.shape, self.block))

    @property
    def size(self) -> int:
        return math.prod(self.counts)

    @property
    def order(self) -> list[int]:
        """The axes in the order in which numbers run through a brick, slowest first."""
        return sorted(range(len(self.shape)), key=lambda a: -self.brick[a] * self.block[a] if self.brick[a] > 1 else 0)

    def brick_of(self, number: int) -> tuple[int, Region]:
        """The first number of the brick that holds a block, and the brick's positions."""
        counts = self.counts
        spans = []
        rest = number
        across = 1
        for axis, (count, size) in enumerate(zip(counts, self.brick)):
            index, rest = divmod(rest, across * size * math.prod(counts[axis + 1 :]))
            spans.append((index * size, min(count, (index + 1) * size)))
            across *= spans[-1][1] - spans[-1][0]
        return number - rest, Region.of(spans)

    def position(self, number: int) -> Shape:
        first, brick = self.brick_of(number)
        position = list(brick.start)
        rest = number - first
        for axis in reversed(self.order):
            rest, step = divmod(rest, brick.shape[axis])
            position[axis] += step
        return tuple(position)

    def number(self, position: Sequence[int]) -> int:
        counts = self.counts
        first = 0
        across = 1
        extents = []
        for axis, (i, count, size) in enumerate(zip(position, counts, self.brick)):
            first += i // size * size * across * math.prod(counts[axis + 1 :])
            extents.append(min(size, count - i // size * size))
            across *= extents[-1]
        within = 0
        for axis in self.order:
            within = within * extents[axis] + position[axis] % self.brick[axis]
        return first + within

    def covering(self, positions: Region) -> Region:
        return Region.of([(a * k, min(n, b * k)) for (a, b), k, n in zip(positions.spans, self.block, self.shape)])

    def region(self, number: int) -> Region:
        position = self.position(number)
        return self.covering(Region(position, tuple(i + 1 for i in position)))

    def to_json(self) -> dict[str, Any]:
        return {key: list(value) for key, value in self._asdict().items()}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> BlockGrid:
        return cls(*(tuple(document[key]) for key in cls._fields))


class Numbering:
    """Numbers the blocks of all passes consecutively, pass after pass."""

    def __init__(self, grids: Sequence[BlockGrid]) -> None:
        self.grids = tuple(grids)
        self._starts = [0, *itertools.accumulate(grid.size for grid in grids)]

    @property
    def size(self) -> int:
        return self._starts[-1]

    def of_pass(self, index: int) -> range:
        return range(self._starts[index], self._starts[index + 1])

    def pass_of(self, number: int) -> int:
        return bisect.bisect_right(self._starts, number) - 1

    def region(self, number: int) -> Region:
        index = self.pass_of(number)
        return self.grids[index].region(number - self._starts[index])

    def number_of(self, index: int, block: Region) -> int:
        """The number of a block of the pass with this index."""
        grid = self.grids[index]
        return self._starts[index] + grid.number([start // size for start, size in zip(block.start, grid.block)])

    def brick(self, number: int) -> tuple[range, Region]:
        """The numbers and positions of the brick that holds a block."""
        index = self.pass_of(number)
        first, brick = self.grids[index].brick_of(number - self._starts[index])
        return range(self._starts[index] + first, self._starts[index] + first + brick.size), brick
