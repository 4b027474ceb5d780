"""Says where in the stored array a block's result lies.

Blocks have the input's axes. Several results, such as a bank's, have one more axis in front. That axis stays
first, or is merged into the channel axis. The axes may then be reordered, as OME-Zarr demands.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape


class Arrangement(NamedTuple):
    order: Shape
    """The stored axes, as positions among the output's axes."""
    bank: int = 0
    """The number of results, or 0 for a single result, which has no axis of its own."""
    merged_into: int | None = None
    """The channel axis, if each of its channels becomes one channel for each result."""

    def result_shape(self, block: Shape) -> Shape:
        """The shape of what a block of this shape computes."""
        return (self.bank, *block) if self.bank else block

    def _spans(self, block: Region) -> list[tuple[int, int]]:
        if self.bank and self.merged_into is None:
            return [(0, self.bank), *block.spans]
        return [
            (a * self.bank, b * self.bank) if axis == self.merged_into else (a, b)
            for axis, (a, b) in enumerate(block.spans)
        ]

    def output_shape(self, shape: Shape) -> Shape:
        """The output's shape, before its axes are reordered."""
        return Region.of(self._spans(Region.whole(shape))).shape

    def stored(self, block: Region) -> Region:
        """The region of the stored array that a block fills."""
        spans = self._spans(block)
        return Region.of([spans[axis] for axis in self.order])

    def values(self, result: Array) -> Array:
        """A block's result, rearranged to fit its region of the stored array."""
        if (axis := self.merged_into) is not None:
            moved = result.transpose([*range(1, axis + 2), 0, *range(axis + 2, result.ndim)])
            result = moved.reshape(self.output_shape(result.shape[1:]))
        return result.transpose(self.order)

    def covering(self, stored: Shape) -> Shape:
        """The smallest block that is a whole number of boxes of this stored shape."""
        sizes = [stored[self.order.index(axis)] for axis in range(len(stored))]
        if self.merged_into is not None:
            sizes[self.merged_into] //= math.gcd(sizes[self.merged_into], self.bank)
        return tuple(sizes[1:] if self.bank and self.merged_into is None else sizes)
