"""The grid of one value in the builder: its axes, and where it lies on the job's input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from haloconv.axes.axis import Axes, Axis, Channels
from haloconv.axes.units import Quantity
from haloconv.inputs.selection.extra import ExtraGrid
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.graticule import Meridians, Parallels
from haloconv_workers.core.grid import AxisMap, GridMap
from haloconv_workers.core.region import Region, Shape

_T = TypeVar("_T")

_ROUNDING = 1e-6
"""The share of a voxel by which rounding may change a count of voxels."""


def _scaled(size: Quantity | None, scale: float) -> Quantity | None:
    return size and Quantity(float(f"{size.value * abs(scale):.12g}"), size.unit)


def _moved_parallels(parallels: Parallels, along: AxisMap, length: int) -> Parallels:
    if parallels.listed:
        rows = along.first_centre + along.scale * np.arange(length)
        return Parallels.of(parallels.ellipsoid, parallels.latitudes(rows))
    first = parallels.first + parallels.step * along.first_centre
    return parallels._replace(first=first, step=parallels.step * along.scale, length=length)


def _moved_meridians(meridians: Meridians, along: AxisMap, length: int) -> Meridians:
    """Columns that still span the globe still wrap. If the last one is cut short, they all have their mean width."""
    around = (meridians.period or math.inf) / abs(along.scale)
    if length > around - 0.5:
        return Meridians(math.tau / min(length, math.ceil(around - _ROUNDING)), length)
    return Meridians(meridians.step * abs(along.scale), length)


def _moved_channels(axis: Axis, along: AxisMap, length: int) -> Axis:
    """Channels that are merely cut out keep their names. Any others are new channels, known by their indices."""
    if axis.channels is None:
        return axis
    first = along.first_centre
    if along.scale == 1 and isinstance(first, int) and 0 <= first <= len(axis.channels.stored) - length:
        stored = axis.channels.stored[first : first + length]
        kept = set(stored)
        wanted = tuple(index for index in axis.channels.wanted if index in kept)
        return axis._replace(channels=axis.channels._replace(stored=stored, wanted=wanted))
    indices = tuple(range(length))
    return axis._replace(labels=(), channels=Channels(tuple(map(str, indices)), indices, indices))


def moved_axis(axis: Axis, along: AxisMap, length: int) -> Axis:
    """An axis as steps see it on a new grid, which has this length and lies on the old one as `along` says."""
    if along == AxisMap() and length == axis.length:
        return axis
    return _moved_channels(axis, along, length)._replace(
        length=length,
        spacing=_scaled(axis.spacing, along.scale),
        ground_size=_scaled(axis.ground_size, along.scale),
        falls=axis.falls != (along.scale < 0),
        parallels=axis.parallels and _moved_parallels(axis.parallels, along, length),
        meridians=axis.meridians and _moved_meridians(axis.meridians, along, length),
    )


class ValueGrid(NamedTuple):
    """The grid of one value.

    A filter reads beyond the job's selection, so a grid may be larger than the part of it that is stored::

        the input's view   |0|1|2|3|4|5|6|7|8|9|     window 2:9
        cropped                |0|1|2|3|4|5|6|       window 0:7
        binned by 3            |  0  |  1  |2|       window 0:3
    """

    axes: Axes
    """The axes as a step sees them, with this grid's lengths and voxel sizes."""
    map: GridMap
    """How the grid lies on the view of the job's input."""
    window: Region
    """The part of the grid that the job's selection covers."""
    mismatch: JobError | None = None
    """For an extra input on a grid of its own: the reason why that is not the input's grid."""
    is_unplaced: bool = False
    """True for an extra input that has no position on the input. Only `shape` and `axes` then hold."""

    @classmethod
    def of_input(cls, axes: Axes, window: Region | None = None) -> ValueGrid:
        """The grid of the job's input, whose axes have their lengths."""
        shape = tuple(axis.length or 0 for axis in axes)
        return cls(axes, GridMap.identity(shape), window or Region.whole(shape))

    @property
    def shape(self) -> Shape:
        return self.map.shape

    @property
    def is_coarse(self) -> bool:
        """True if a voxel is larger than one of the input's."""
        return bool(abs(np.linalg.det(self.map.matrix)) > 1 + _ROUNDING)

    def on_selection(self, of_input: ValueGrid) -> GridMap:
        """How this grid's window lies on the input's selection. An output's description follows this map."""
        return self.map.then(GridMap.of_region(self.window)).relative_to(GridMap.of_region(of_input.window))

    def then(self, later: GridMap, axes: Axes | None = None) -> ValueGrid:
        """The grid that a step makes from this one. A step that shears or rotates must give the new `axes`.

        An axis that the step changes is stored whole, so the step's source must be cropped along it.
        """
        if axes is None and later == GridMap.identity(self.shape):
            return self
        spans = [
            span if later.keeps(axis, self.shape) else (0, later.shape[axis])
            for axis, span in enumerate(self.window.spans)
        ]
        axes = axes or tuple(map(moved_axis, self.axes, later.axes, later.shape))
        return ValueGrid(axes, self.map.then(later), Region.of(spans))

    def of_extra(self, extra: ExtraGrid, mismatch: JobError | None) -> ValueGrid:
        """The grid of an extra input, if this is the input's. It has one voxel along each axis that it lacks."""
        shape = [1 if axis in extra.lacking else length for axis, length in enumerate(self.shape)]
        maps = list(GridMap.by_extent(self.shape, tuple(shape)).axes)
        for own in extra.own_axes:
            shape[own.axis], maps[own.axis] = own.described.length or 0, own.map
        grid = self.then(GridMap.along_axes(tuple(shape), *zip(*maps)))
        axes = list(grid.axes)
        for axis, _, described in extra.own_axes:
            spacing = described.spacing if extra.is_unplaced else axes[axis].spacing or described.spacing
            axes[axis] = axes[axis]._replace(spacing=spacing, meridians=described.meridians or axes[axis].meridians)
        return (
            grid if grid is self else grid._replace(axes=tuple(axes), mismatch=mismatch, is_unplaced=extra.is_unplaced)
        )

    def stretched_like(self, other: ValueGrid) -> ValueGrid:
        """This grid with each axis of length 1 replaced by the other grid's, as in NumPy's broadcasting."""
        stretched = [axis for axis, length in enumerate(self.shape) if length == 1 != other.shape[axis]]
        if not stretched:
            return self
        between = other.map.relative_to(self.map)

        def chosen(own: Sequence[_T], others: Sequence[_T]) -> tuple[_T, ...]:
            return tuple(others[axis] if axis in stretched else entry for axis, entry in enumerate(own))

        ndim = len(self.shape)
        scales = chosen((1,) * ndim, [row[axis] for axis, row in enumerate(between.matrix)])
        later = GridMap.along_axes(chosen(self.shape, other.shape), scales, chosen((0,) * ndim, between.offset))
        window = Region.of(chosen(self.window.spans, other.window.spans))
        return ValueGrid(chosen(self.axes, other.axes), self.map.then(later), window)

    def broadcasts_to(self, other: ValueGrid) -> bool:
        """Tell if the two grids are the same on every axis along which this one has more than one voxel."""
        between = other.map.relative_to(self.map)
        return all(length == 1 or between.keeps(axis, self.shape) for axis, length in enumerate(self.shape))
