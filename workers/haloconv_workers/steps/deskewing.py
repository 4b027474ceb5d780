"""Interpolates a skewed stack onto a rectangular grid."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.interpolation import SNAP, Slant, SlantedBlock
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.region import Region, Shape, slab_shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.interpolation import MOST_VOXELS, bind_slant, copy_bytes
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep, cut_at_faces

Point = tuple[float, float]
"""A plane and a column of the stack, as indices."""


def _clipped(polygon: list[Point], depth: Callable[[Point], float]) -> list[Point]:
    """The part of a convex polygon in which a linear function is not negative."""
    kept = []
    for start, end in zip(polygon, polygon[1:] + polygon[:1]):
        if depth(start) >= 0:
            kept.append(start)
        if (depth(start) >= 0) != (depth(end) >= 0):
            share = depth(start) / (depth(start) - depth(end))
            kept.append((start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])))
    return kept


def _within_stack(polygon: list[Point], size: tuple[int, int]) -> list[Point]:
    """The part of a convex polygon that lies within the stack's outer faces, with room for rounding."""

    def depth(axis: int, side: int, point: Point) -> float:
        return size[axis] / 2 + 2 * SNAP + side * (point[axis] + 0.5 - size[axis] / 2)

    for axis in range(2):
        for side in (-1, 1):
            polygon = _clipped(polygon, functools.partial(depth, axis, side))
    return polygon


def _span_around(positions: Sequence[float], margin: float, length: int) -> tuple[int, int]:
    """The voxels that are blended at any position within `margin` of these."""
    ends = math.floor(min(positions) - margin + SNAP / 2), math.ceil(max(positions) + margin - SNAP / 2)
    first, last = (min(max(end, 0), length - 1) for end in ends)
    return first, last + 1


@dataclass(frozen=True)
class Deskew(UnaryStep):
    """The stack's value at the centre of each new voxel, and a hole where that lies outside the stack."""

    slant: Slant
    size: tuple[int, int]
    """The result's numbers of layers and of columns."""

    def _with_spans(self, region: Region, spans: Sequence[tuple[int, int]]) -> Region:
        replaced = dict(zip(self.slant.axes, spans))
        return Region.of([replaced.get(axis, span) for axis, span in enumerate(region.spans)])

    def _starts(self, region: Region) -> tuple[int, int]:
        return region.start[self.slant.axes[0]], region.start[self.slant.axes[1]]

    def grid_map(self, volume: Shape) -> GridMap:
        same = GridMap.identity(volume)
        matrix, offset = list(map(list, same.matrix)), list(same.offset)
        layers, columns = self.slant.axes
        for axis, slope in ((layers, self.slant.plane), (columns, self.slant.column)):
            matrix[axis][layers], matrix[axis][columns] = slope.per_layer, slope.per_column
            offset[axis] = slope.at(-0.5, -0.5) + 0.5
        shape = self._with_spans(Region.whole(volume), [(0, length) for length in self.size]).shape
        return GridMap(shape, tuple(map(tuple, matrix)), tuple(offset))

    def reach(self, ndim: int) -> Shape:
        return tuple(int(axis in self.slant.axes) for axis in range(ndim))

    def pieces(self, wanted: Region, volume: Shape) -> list[Region]:
        lengths = dict(zip(self.slant.axes, self.size))
        return cut_at_faces(wanted, [lengths.get(axis) for axis in range(len(volume))])

    def _folded(self, piece: Region) -> Region:
        """A piece that a later step reads round the faces, moved into the volume."""
        starts = [start % length for start, length in zip(self._starts(piece), self.size)]
        return self._with_spans(piece, [(a, a + piece.shape[axis]) for a, axis in zip(starts, self.slant.axes)])

    def _read_by(self, piece: Region) -> Region | None:
        """The region of the stack that a piece reads, or None if no plane covers any of the piece."""
        slant = self.slant
        (top, bottom), (left, right) = (self._folded(piece).spans[axis] for axis in slant.axes)
        corners = [(top, left), (top, right - 1), (bottom - 1, right - 1), (bottom - 1, left)]
        covered = _within_stack([(slant.plane.at(*corner), slant.column.at(*corner)) for corner in corners], slant.size)
        if not covered:
            return None
        margins = 0, 0 if slant.keeps_planes else abs(slant.shear)
        return self._with_spans(piece, list(map(_span_around, zip(*covered), margins, slant.size)))

    def _read_by_all(self, wanted: Region, volume: Shape) -> list[Region]:
        return [region for piece in self.pieces(wanted, volume) if (region := self._read_by(piece))]

    def needs(self, wanted: Region, volume: Shape) -> Region:
        """The box around the part of the stack that lies in `wanted`. If there is none, it is one line of the stack."""
        regions = self._read_by_all(wanted, volume)
        return functools.reduce(Region.hull, regions) if regions else self._with_spans(wanted, [(0, 1), (0, 1)])

    def constant_in(self, wanted: Region, volume: Shape, sources: Sequence[float | None]) -> float | None:
        return super().constant_in(wanted, volume, sources) if self._read_by_all(wanted, volume) else math.nan

    def of_constant(self, value: float) -> float | None:
        return value if math.isnan(value) else None

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        work = []
        uncovered = []
        for piece in self.pieces(target.region, volume):
            for within in Region.whole(piece.shape).split(slab_shape(piece.shape, MOST_VOXELS)):
                part = within.moved(piece.start)
                if (read := self._read_by(part)) is None:
                    uncovered.append(part.slices(target.region))
                    continue
                block = SlantedBlock(self.slant, self._starts(read), self._starts(self._folded(part)))
                fill = bind_slant(runtime, block, source.part(read).layout, target.part(part).layout)
                work.append((fill, read.slices(source.region), part.slices(target.region)))

        def run(x: Array, out: Array) -> None:
            for fill, read, written in work:
                fill(x[read], out[written])
            for written in uncovered:
                out[written] = math.nan

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        return Estimate((), 0.0, copy_bytes(device, source.part(self.needs(target.region, volume)).layout))


@dataclass(frozen=True)
class MaskDeskew(Deskew):
    """`Deskew` for an output's mask, in which a hole means the same as 0."""

    def of_constant(self, value: float) -> float | None:
        return value if value == 0 else super().of_constant(value)
