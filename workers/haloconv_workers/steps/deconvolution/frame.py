"""Where the estimate of one block lies.

A block with its halo is iterated as if it were the whole volume. At a true face the estimate goes on into a margin,
where nothing is observed (Bertero and Boccacci 2005)::

    estimate   |margin|       block       |  halo  |
    observed          |                            |

An algorithm with a boundary has no margin.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.steps.base import Slab
from haloconv_workers.steps.deconvolution.algorithm import Algorithm, Projector, sets_of
from haloconv_workers.steps.deconvolution.holes import nearby_mean
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.profile import Profile
from haloconv_workers.steps.varying import Varying


@functools.lru_cache(maxsize=16)
def plane_sums(stencil: Stencil, axis: int) -> tuple[Array, int]:
    """The sum of each plane of the weights along an axis of the volume, and which plane has the anchor."""
    if axis not in stencil.axes:
        return np.array([stencil.total]), 0
    own = stencil.axes.index(axis)
    return stencil.dense.sum(tuple(other for other in range(len(stencil.axes)) if other != own)), stencil.anchor[own]


class BlockFrame(NamedTuple):
    corner: Shape
    """That of the estimate in the volume. It is negative where there is a margin."""
    estimate: Slab
    """The whole of an array, which is a volume of its own."""
    observed: Region
    """Within the estimate."""
    is_finite: bool
    """Whether the estimate is known to stay finite."""

    @classmethod
    def around(cls, held: Region, volume: Shape, margin: Shape, dtype: DType, is_finite: bool) -> BlockFrame:
        """`held` is what is observed, and lies within the volume."""
        before = [width if start == 0 else 0 for width, start in zip(margin, held.start)]
        after = [width if stop == length else 0 for width, stop, length in zip(margin, held.stop, volume)]
        shape = [a + length + b for a, length, b in zip(before, held.shape, after)]
        corner = tuple(start - a for start, a in zip(held.start, before))
        estimate = Slab.contiguous(Region.whole(shape), dtype)
        return cls(corner, estimate, Region.whole(held.shape).moved(before), is_finite)

    @property
    def shape(self) -> Shape:
        return self.estimate.region.shape

    @property
    def dtype(self) -> DType:
        return self.estimate.layout.dtype

    def placed(self, projector: Projector, boundary: Boundary) -> Projector:
        """A projector for the estimate's array, with this boundary at its edges."""
        sets = tuple(
            dataclasses.replace(linear, boundary=boundary, reads_finite=self.is_finite) for linear in sets_of(projector)
        )
        if isinstance(projector, Linear):
            return sets[0]
        return Varying(sets, projector.grid.moved(tuple(-start for start in self.corner)), projector.spreads)

    def placed_back(self, projector: Projector, boundary: Boundary) -> Projector:
        """As `placed`, for the back projection of an array that is zero in the margin, and beyond if there is one."""
        placed = self.placed(projector, boundary)
        has_margin = self.observed != self.estimate.region
        return (
            dataclasses.replace(placed, support=self.observed) if has_margin and isinstance(placed, Linear) else placed
        )

    def fill_mean(self, algorithm: Algorithm) -> Gaps:
        """The filter that fills holes for the first estimate."""
        ndim = len(self.shape)
        return nearby_mean(algorithm.blur.reach(ndim), algorithm.estimate_boundary(ndim))

    def steps(self, blur: Projector, axis: int, longest: float) -> Profile:
        """Along an axis, 1 over the share of each position's light that is observed.

        Near an edge or a corner, the largest of the axes' steps is too short, and so it is safe.
        """
        start, stop = self.observed.spans[axis]
        positions = np.arange(self.shape[axis])
        seen = np.full(len(positions), 1 / longest)
        for linear in sets_of(blur):
            planes, anchor = plane_sums(linear.stencil, axis)
            running = np.concatenate([[0.0], np.cumsum(planes)])
            last, first = (np.clip(positions + anchor + 1 - end, 0, len(planes)) for end in (start, stop))
            seen = np.maximum(seen, running[last] - running[first])
        return Profile(axis, (1 / seen).astype(self.dtype))
