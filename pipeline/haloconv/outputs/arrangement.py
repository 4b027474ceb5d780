"""How a block's result lies in the stored array.

Blocks have the input's axes. A bank's result has one more in front, which becomes a new first axis or is merged into
the channel axis, channel by channel. The axes may then be reordered, as OME-Zarr demands.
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
    """The number of a bank's filters."""
    merged_into: int | None = None

    def result_shape(self, block: Shape) -> Shape:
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
        spans = self._spans(block)
        return Region.of([spans[axis] for axis in self.order])

    def values(self, result: Array) -> Array:
        """A result, as `stored` wants it."""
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
