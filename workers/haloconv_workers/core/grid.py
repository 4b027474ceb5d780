"""How one grid of voxels lies on another."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.region import Region, Shape, ceil_div

Vector = tuple[float, ...]

_SAME_POSITION = 1e-3
"""Two grids are the same if no voxel of one lies further than this share of a voxel from its twin."""
_ROUNDING = 1e-12
"""A computed entry of a map is a whole number if it is this near to one, in proportion to its terms."""
_TYPED_DIGITS = 9
"""The most digits that a user is taken to give a voxel size."""
_SCALE_ROUNDING = 1e-11
"""The share by which a scale may be off, since a quotient of two sizes is rounded to twelve digits."""


def _dot(row: Sequence[float], column: Sequence[float]) -> float:
    """The dot product. A result that is whole but for rounding is made whole, as that of 49 and 1 / 49 is."""
    terms = [a * b for a, b in zip(row, column)]
    total = sum(terms)
    return round(total) if abs(total - round(total)) <= _ROUNDING * sum(map(abs, terms)) else total


class AxisMap(NamedTuple):
    """One axis of a `GridMap`: position `p` lies at `scale * p + offset` on the source's axis."""

    scale: float = 1
    offset: float = 0

    @classmethod
    def of_indices(cls, indices: range) -> AxisMap:
        """The map of a selection. Each selected voxel keeps its centre, and becomes as wide as the step."""
        return cls(indices.step, indices.start + (1 - indices.step) / 2)

    @property
    def first_centre(self) -> float:
        """The index on the source's axis at which voxel 0 has its centre. It is an int if it is a whole number."""
        centre = self.offset + (self.scale - 1) / 2
        return centre if centre % 1 else int(centre)

    def voxel_size(self, source_size: float) -> float:
        """The size of this axis's voxels. It is the size that was asked for, without the rounding of a quotient."""
        size = source_size * self.scale
        typed = float(f"{size:.{_TYPED_DIGITS}g}")
        return typed if self.scale % 1 and math.isclose(typed, size, rel_tol=_SCALE_ROUNDING) else size

    def position_of(self, source_position: float) -> float:
        """Where a position on the source's axis lies on this one. Both count from the first voxel's corner."""
        return (source_position - self.offset) / self.scale

    def index_of(self, source_index: float) -> float:
        """Where an index on the source's axis lies on this one. Both count from the first voxel's centre."""
        return source_index - self.offset if self.scale == 1 else self.position_of(source_index + 0.5) - 0.5


class GridMap(NamedTuple):
    """A grid of `shape` voxels, whose position `p` lies at `matrix @ p + offset` on its source's grid.

    Positions count from the corner of the first voxel, so voxel `i` spans `[i, i + 1)` and has its centre at `i + 0.5`.
    Boxes of three voxels have the matrix `((3,),)` and the offset `(0,)`::

        source   |0|1|2|3|4|5|6|7|
        grid     |  0  |  1  | 2 |
    """

    shape: Shape
    matrix: tuple[Vector, ...]
    """The matrix has one row for each axis of the source."""
    offset: Vector

    @classmethod
    def along_axes(cls, shape: Shape, scales: Sequence[float], offset: Sequence[float]) -> GridMap:
        """A map that stretches and moves each axis by itself."""
        axes = range(len(shape))
        matrix = tuple(tuple(scales[row] if column == row else 0 for column in axes) for row in axes)
        return cls(shape, matrix, tuple(offset))

    @classmethod
    def of_boxes(cls, source: Shape, factors: Shape) -> GridMap:
        """The grid whose voxels each span `factors` voxels of the source. The last on an axis may be cut short."""
        return cls.along_axes(tuple(map(ceil_div, source, factors)), factors, (0,) * len(source))

    @classmethod
    def of_region(cls, region: Region) -> GridMap:
        """The grid of a box that is cut out of the source."""
        return cls.along_axes(region.shape, (1,) * len(region.shape), region.start)

    @classmethod
    def by_extent(cls, source: Shape, shape: Shape) -> GridMap:
        """The grid of this shape whose faces lie on the source's faces."""
        scales = [old / new if old % new else old // new for old, new in zip(source, shape)]
        return cls.along_axes(shape, scales, (0,) * len(shape))

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def identity(shape: Shape) -> GridMap:
        """The map of a grid onto itself."""
        return GridMap.of_boxes(shape, (1,) * len(shape))

    @property
    def axes(self) -> tuple[AxisMap, ...]:
        """The map of each axis. Raises ValueError if the matrix mixes axes."""
        scales = tuple(row[axis] for axis, row in enumerate(self.matrix))
        if self != self.along_axes(self.shape, scales, self.offset):
            raise ValueError(f"The matrix {self.matrix} shears or rotates, so its axes have no maps of their own.")
        return tuple(map(AxisMap, scales, self.offset))

    def source_position(self, position: Sequence[float]) -> Vector:
        """Where a position on this grid lies on the source's grid."""
        return tuple(_dot((*row, offset), (*position, 1)) for row, offset in zip(self.matrix, self.offset))

    def then(self, later: GridMap) -> GridMap:
        """How a grid that is made from this one lies on this one's source."""
        if later == self.identity(self.shape):
            return self
        matrix = tuple(tuple(_dot(row, column) for column in zip(*later.matrix)) for row in self.matrix)
        return GridMap(later.shape, matrix, self.source_position(later.offset))

    def inverse(self, source: Shape) -> GridMap:
        """How the source's grid, which has this shape, lies on this one."""
        inverted = np.linalg.inv(np.array(self.matrix, np.float64))
        # Rounding must not mix axes that the matrix keeps apart.
        inverted[np.abs(inverted) < _ROUNDING * np.abs(inverted).max(axis=1, keepdims=True)] = 0
        matrix = tuple(map(tuple, inverted.tolist()))
        return GridMap(source, matrix, tuple(-_dot(row, self.offset) for row in matrix))

    def relative_to(self, other: GridMap) -> GridMap:
        """How this grid lies on another, if both maps have the same source."""
        if self == other:
            return self.identity(self.shape)
        if other == self.identity(other.shape):
            return self
        # No grid has an empty shape, so `then` takes no short cut.
        return other.inverse(()).then(self)

    def keeps(self, axis: int, source: Shape) -> bool:
        """Tell if each voxel has the same index along an axis as it has in the source, which has this shape."""
        drifts = (
            abs(entry - (column == axis)) * n for column, (entry, n) in enumerate(zip(self.matrix[axis], self.shape))
        )
        return self.shape[axis] == source[axis] and abs(self.offset[axis]) + sum(drifts) <= _SAME_POSITION

    def is_close(self, other: GridMap) -> bool:
        """Tell if two maps of one source give the same grid, but for rounding."""
        if self == other:
            return True
        between = self.relative_to(other)
        return all(between.keeps(axis, other.shape) for axis in range(len(self.shape)))

    def has_boxes_along(self, axis: int) -> bool:
        """Tell if each voxel covers a run of whole voxels along an axis of the source, whatever its other indices."""
        row = self.matrix[axis]
        is_alone = not any(entry for column, entry in enumerate(row) if column != axis)
        return is_alone and row[axis] >= 1 and not row[axis] % 1 and not self.offset[axis] % 1


class Reach(NamedTuple):
    """Along one axis, outputs `[a, b)` read at most `[a * scale + offset - halo, b * scale + offset + halo)`."""

    scale: int
    offset: int
    halo: int
    wraps: bool = False
    """True if the halo goes on round the faces."""
    is_exact: bool = True
    """False where the grid is sheared, refined or moved by a fraction. The halo then covers the whole axis.

    Only `Program.needs` can tell how little a block reads along such an axis.
    """
