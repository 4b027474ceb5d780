"""Where the voxels of a new grid lie on their source, as the loops and kernels that interpolate are told.

Positions here are indices: voxel `i` has its centre at `i`. They are computed in float64 from indices in the whole
volume, so no block changes them. Every interpolation blends the nearest voxel with the one beyond the position. The
result is a hole where the nearest voxel is one, and the nearest voxel's value where only the other is.
"""

from __future__ import annotations

from typing import NamedTuple

from haloconv_workers.core.layout import Array

SNAP = 2.0**-26
"""A position that is this near to a voxel's centre lies on it, and one that is this near to a face counts as past it.

So rounding never decides which voxels are read.
"""


class Taps(NamedTuple):
    """An interpolation along one axis. Each array has one entry for each index of the result."""

    axis: int
    near: Array
    """The index of the nearest voxel."""
    far: Array
    """The index of the voxel on the other side of the position. It is the nearest one if `share` is 0."""
    share: Array
    """The weight of the far voxel, which is at most a half."""


class Slope(NamedTuple):
    """A position that changes evenly with a result's indices along z and along the axis of the skew."""

    first: float
    per_layer: float
    per_column: float

    def at(self, layer: float, column: float) -> float:
        return self.first + self.per_layer * layer + self.per_column * column


class Slant(NamedTuple):
    """An interpolation in a stack whose planes each lie `shear` columns further along than the one before.

    A point `x` is blended from the two planes beside it, at the points `o` straight above and below it in the sample::

        plane 1        |0|1|o|3|4|5|6|
                            x
        plane 0    |0|1|2|3|o|5|6|
    """

    axes: tuple[int, int]
    """The axis of the planes, which becomes that of the result's layers, and the axis of the columns."""
    plane: Slope
    column: Slope
    """The column that a point would have on a plane through it."""
    shear: float
    size: tuple[int, int]
    """The numbers of planes and of columns in the whole stack. A point beyond their outer faces is a hole."""

    @property
    def keeps_planes(self) -> bool:
        """True if every point lies on a plane, so that only its columns are blended."""
        return not any(number % 1 for number in self.plane)


class SlantedBlock(NamedTuple):
    """One block of a `Slant`, with the position of its two arrays in their volumes."""

    slant: Slant
    source_start: tuple[int, int]
    target_start: tuple[int, int]
