"""Boxes in whole-array coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_share(total: int, most: int) -> int:
    """The smallest part that cuts `total` into as few parts as `most` does."""
    return ceil_div(total, ceil_div(total, most))


def slab_shape(shape: Shape, most: int) -> Shape:
    """The largest box of at most this many values that is one stretch of an array in C order."""
    slab: list[int] = []
    for length in reversed(shape):
        slab.insert(0, max(1, min(length, most)))
        most //= max(1, length)
    return tuple(slab)


def tile_with_halo(shape: Shape, taps: Shape, most: int, row_cost: int = 0) -> Shape:
    """A tile of an array that has at most this many values with its halo, unless it would then be mostly halo.

    `taps` is the shape of a window. Starting a row of the tile costs as much as `row_cost` values.
    """
    tile = list(shape)
    # Of two axes without a halo, the slower one is halved first.
    overheads = [length - 1 + 1e-3 * (1 + axis) for axis, length in enumerate(taps)]
    overheads[-1] += row_cost
    while math.prod(length + side - 1 for length, side in zip(tile, taps)) > most:
        axes = [axis for axis, length in enumerate(tile) if length > max(1, 2 * (taps[axis] - 1))]
        if not axes:
            break
        longest = max(axes, key=lambda axis: tile[axis] / overheads[axis])
        tile[longest] = ceil_div(tile[longest], 2)
    return tuple(tile)


class Region(NamedTuple):
    """A half-open box.

    Where a step wraps, coordinates run on past the faces, and position `i` stands for `i mod n`::

        volume         |0 1 2 3 4 5 6 7|
        Region(-2, 3)  6 7|0 1 2
    """

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Region:
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def of(cls, spans: Sequence[tuple[int, int]]) -> Region:
        return cls(tuple(a for a, _ in spans), tuple(b for _, b in spans))

    @property
    def spans(self) -> list[tuple[int, int]]:
        return list(zip(self.start, self.stop))

    @property
    def shape(self) -> Shape:
        return tuple(b - a for a, b in zip(self.start, self.stop))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slices(self, within: Region | None = None) -> tuple[slice, ...]:
        """Index this box in an array that holds `within`, by default the whole volume."""
        origin = within.start if within is not None else (0,) * len(self.start)
        return tuple(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, origin))

    def moved(self, by: Sequence[int]) -> Region:
        return Region.of([(a + d, b + d) for (a, b), d in zip(self.spans, by)])

    def grown(self, by: Sequence[int]) -> Region:
        return Region.of([(a - d, b + d) for (a, b), d in zip(self.spans, by)])

    def intersection(self, other: Region) -> Region:
        start = tuple(map(max, self.start, other.start))
        return Region(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def hull(self, other: Region) -> Region:
        return Region(tuple(map(min, self.start, other.start)), tuple(map(max, self.stop, other.stop)))

    def split(self, cell: Sequence[int]) -> Iterator[Region]:
        """Cut at every multiple of `cell`."""
        cuts = [
            [(max(a, i * n), min(b, (i + 1) * n)) for i in range(a // n, ceil_div(b, n))]
            for (a, b), n in zip(self.spans, cell)
        ]
        return map(Region.of, itertools.product(*cuts))

    def folded(self, shape: Shape) -> Region:
        """Move a box that crosses no face by whole periods, into the volume."""
        return self.moved([-(a // n) * n for a, n in zip(self.start, shape)])

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in self.spans) + "]"
