"""How one grid of voxels lies on another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from haloconv_workers.core.region import Shape, ceil_div

Vector = tuple[float, ...]


def _dot(row: Sequence[float], column: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(row, column))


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
        return tuple(_dot(row, position) + offset for row, offset in zip(self.matrix, self.offset))

    def then(self, later: GridMap) -> GridMap:
        """How a grid that is made from this one lies on this one's source."""
        if later == self.identity(self.shape):
            return self
        matrix = tuple(tuple(_dot(row, column) for column in zip(*later.matrix)) for row in self.matrix)
        return GridMap(later.shape, matrix, self.source_position(later.offset))


class Reach(NamedTuple):
    """Along one axis, outputs `[a, b)` read at most `[a * scale + offset - halo, b * scale + offset + halo)`."""

    scale: int
    offset: int
    halo: int
    wraps: bool = False
    """True if the halo goes on round the faces."""
