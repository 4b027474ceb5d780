"""Chooses the regions of a result that `verify` checks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from haloconv.design.extents import finest_shape, result_halo
from haloconv.design.passes import Computation
from haloconv_workers.core.region import Region, Shape, ceil_div

_SAMPLE_VALUES = 1 << 15
_PIECE_VALUES = 1 << 21
_CHEAP_WEIGHT = 16
"""A sample shrinks once each of its values is made from more than this many voxels."""
_SHARES = {"first face": 0.1, "last face": 0.1, "seam": 0.45, "anywhere": 0.35}
"""How often a sample lies at each kind of position, along each axis."""


class Regions:
    """The regions of one pass's result."""

    def __init__(self, last: Computation, whole: Computation) -> None:
        """`last` is the pass itself, and `whole` gives the same values without any hidden array."""
        self._last = last
        self.whole = Region.whole(last.shape)
        self.halo = result_halo(last.program, last.source.shape)
        weight = math.prod(finest_shape(whole.program, whole.source.shape)) / math.prod(whole.grid.shape)
        self._sample = self._box(_SAMPLE_VALUES / max(1, weight / _CHEAP_WEIGHT))
        self._piece = self._box(_PIECE_VALUES / weight)

    def _box(self, values: float) -> Shape:
        """A shape of about this many values, which is long on the axes that have a halo."""
        shape = self.whole.shape
        box = [1] * len(shape)
        while math.prod(box) < values and (room := [axis for axis, n in enumerate(shape) if box[axis] < n]):
            axis = min(reversed(room), key=lambda axis: box[axis] / (self.halo[axis] + 1))
            box[axis] = min(shape[axis], 2 * box[axis])
        return tuple(box)

    def pieces(self, region: Region) -> Iterator[Region]:
        """All that a region has of the result, in pieces that fit the memory."""
        return region.intersection(self.whole).split(self._piece)

    def _around(self, centre: Sequence[int]) -> Region:
        axes = zip(centre, self._sample, self.whole.shape)
        return Region.whole(self._sample).moved([min(max(0, int(at) - size // 2), n - size) for at, size, n in axes])

    def _centres(self, block: Shape, rng: np.random.Generator) -> Iterator[Sequence[int]]:
        """The first and last corners, and then points that on each axis lie at a face, on a seam, or anywhere."""
        yield from self.whole
        while True:
            centre: list[int] = []
            for length, step in zip(self.whole.shape, block):
                seam = step * int(rng.integers(1, max(2, ceil_div(length, step))))
                centre.append(int(rng.choice([0, length, seam, int(rng.integers(length))], p=list(_SHARES.values()))))
            yield centre

    def sampled(self, count: int, block: Shape, marked: Sequence[Shape], rng: np.random.Generator) -> Iterator[Region]:
        """This many regions, of which the last lie around the `marked` voxels. `block` is the run's block shape.

        All of the result is given instead where that takes under half the work, as when the halos overlap much.
        """
        if math.prod(map(ceil_div, self.whole.shape, self._sample)) <= count:
            regions = list(self.whole.split(self._sample))
        else:
            centres = [*itertools.islice(self._centres(block, rng), count - len(marked)), *marked]
            regions = list(map(self._around, centres))
        budget = sum(self._last.needs(region).size for region in regions) / 2
        if self.whole.size < budget and sum(self._last.needs(own).size for own in self.pieces(self.whole)) < budget:
            return self.pieces(self.whole)
        return iter(regions)
