"""What an engine for rank filters is asked to compute."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Array, DType, Flags, Layout, Numbers
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.stencil import Stencil

HoleRule = Literal["propagate", "interpolate", "preserve"]
"""What a window with holes gives.

With `propagate` the result is a hole. With `interpolate` it is the percentile of the valid values, and a hole if there
are none. `preserve` is `interpolate`, except that the result is also a hole wherever the source has one.
"""

MINIMUM = 0.0
MEDIAN = 50.0
MAXIMUM = 100.0


def rank_among(count: int, percent: float) -> int:
    """The position of a percentile among `count` sorted values, by the rule of `scipy.ndimage.percentile_filter`."""
    return min(int(count * percent / 100.0), count - 1)


def holes_in(values: Array, nodata: float | None) -> Array:
    """A mask of the values that are `nodata`, or without one of those that are NaN. It lies on the values' device."""
    return values != values if nodata is None else values == values.dtype.type(nodata)


def stretches_of(footprint: Flags, axis: int) -> tuple[Numbers, Numbers]:
    """The first voxel and the length of each unbroken stretch of a footprint along one axis."""
    changes = np.argwhere(np.diff(np.moveaxis(footprint, axis, -1), prepend=False, append=False))
    starts, stops = changes[::2], changes[1::2]
    return np.insert(starts[:, :-1], axis, starts[:, -1], 1), stops[:, -1] - starts[:, -1]


class RankProblem(NamedTuple):
    """Fill a target array with a percentile of each window of a source array.

    The boundary applies at the source's own edges, and target index 0 lies over source index `offset`. Axes that the
    stencil lacks are batch axes, of equal length in both arrays. Strides may be anything, zero and negative too.

    Both arrays have one dtype, in native byte order: an integer of 8 to 64 bits, float32 or float64. Infinities are
    values like any other. Zeros of either sign are equal, so an engine may give either.
    """

    stencil: Stencil
    """The footprint, on at most three axes. The window is where the weights are 1, and all others are 0.

    The stencil's anchor is the origin. The window has at least one voxel, which need not be the anchor.
    """
    percent: float
    """From MINIMUM to MAXIMUM. `rank_among` turns it into a rank."""
    boundary: Boundary
    """The dtype holds its `cval` exactly. If `cval` is NaN or `nodata`, there are holes beyond a constant face."""
    source: Layout
    target: Layout
    offset: Shape
    hole_rule: HoleRule = "propagate"
    nodata: int | None = None
    """The value that marks a hole in both arrays, if they hold integers. In floats a hole is always NaN."""
    is_one_of_many: bool = False
    """True if the caller has many footprints, as on a sphere. An engine should then not compile code for this one."""

    @property
    def dtype(self) -> DType:
        return self.target.dtype

    @property
    def may_have_holes(self) -> bool:
        """True for all floats, although most hold no NaN. So an engine must be quick where it meets no hole."""
        return self.dtype.kind == "f" or self.nodata is not None

    @property
    def hole(self) -> float | None:
        """The value that marks a hole, if the dtype has one."""
        return math.nan if self.dtype.kind == "f" else self.nodata

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of voxels in a window."""
        return self.stencil.nonzero

    @property
    def is_box(self) -> bool:
        return self.count == self.stencil.size

    @property
    def is_extreme(self) -> bool:
        """True for the minimum and the maximum, which need no count of the valid values."""
        return self.percent in (MINIMUM, MAXIMUM)

    @property
    def rank(self) -> int:
        """The position of the result among the sorted values of a window without holes."""
        return rank_among(self.count, self.percent)

    def ranks(self) -> NDArray[np.int32]:
        """The rank for each number of valid values, from 0 to `count`. The entry for 0 is -1."""
        counts = np.arange(self.count + 1)
        return np.minimum((counts * self.percent / 100.0).astype(np.int32), counts - 1).astype(np.int32)

    @property
    def taps(self) -> Shape:
        """The footprint's length on every axis of the arrays."""
        return self.stencil.spread(self.stencil.shape, len(self.offset), 1)

    @property
    def shift(self) -> Shape:
        """The source index under the footprint's first corner, for target index 0."""
        anchor = self.stencil.spread(self.stencil.anchor, len(self.offset), 0)
        return tuple(offset - before for offset, before in zip(self.offset, anchor))

    def covered(self, part: Region) -> Region:
        """The source positions that the windows of `part` of the target cover. They may lie beyond the source."""
        axes = zip(part.spans, self.shift, self.taps)
        return Region.of([(start + shift, stop + shift + taps - 1) for (start, stop), shift, taps in axes])
