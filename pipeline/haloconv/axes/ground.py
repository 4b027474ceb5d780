"""The sizes on the ground of pixels that lie on the Earth."""

from __future__ import annotations

import numpy as np

from haloconv.axes.axis import Axes, label
from haloconv.axes.doubtful_sizes import ObliqueSize
from haloconv.axes.units import Quantity
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.graticule import POLE, Parallels
from haloconv_workers.core.layout import Array

METRE = Quantity(1, "m")
_DEGREE = Quantity(1, "degree")
_SAME_SIZE = 0.01
"""Pixels whose sizes on the ground differ by less than this share count as equal."""
_GEOGRAPHIC_NAMES = ("lat", "latitude", "lon", "longitude")


def _why_unmeasured(axes: Axes, index: int) -> str | None:
    """The reason why distances on the Earth can't be known along an axis, or None if nothing prevents that."""
    axis = axes[index]
    if axis.unmeasured:
        return axis.unmeasured
    if axis.ground_size:
        return None
    if not axis.is_on_earth:
        is_angle = axis.spacing and axis.spacing.in_units_of(_DEGREE)
        return "it has no coordinates." if is_angle and str(axis.name).lower() in _GEOGRAPHIC_NAMES else None
    rows = [other for other in axes if other.parallels]
    if len(rows) != 1:
        return "the array needs exactly one axis of latitudes, in order and within 90 degrees of the equator."
    parallels = rows[0].parallels
    assert parallels
    ends = parallels.latitudes(np.array([0.5, parallels.length - 1.5]))
    if parallels.length > 1 and np.abs(ends).max() > POLE:
        return "its rows reach beyond a pole."
    return "it has one latitude only." if axis.parallels and not axis.parallels.step and axis.is_single else None


def is_on_earth(axes: Axes, index: int) -> bool:
    """Tell whether lengths along an axis are distances on the Earth. Raises JobError if they can't be known."""
    if isinstance(axes[index].spacing, ObliqueSize):
        raise JobError(
            f"the cell is oblique, so lengths along axis {label(axes, index)} don't give distances in space.",
            "Resample the map onto a square grid, or work in pixels. To measure along the cell's axes, give "
            "input.voxel_size.",
        )
    if reason := _why_unmeasured(axes, index):
        raise JobError(
            f"distances on the Earth along axis {label(axes, index)} can't be known, because {reason}",
            "Regrid to regular latitudes and longitudes, give input.voxel_size in metres, or work in pixels.",
        )
    return axes[index].is_on_earth


def latitude_axis(axes: Axes) -> tuple[int, Parallels]:
    """The index and the parallels of the axis of latitudes. Call this only if some axis `is_on_earth`."""
    return next((index, axis.parallels) for index, axis in enumerate(axes) if axis.parallels)


def pixel_sizes(axes: Axes, index: int) -> Array:
    """The lengths in metres that pixels have along an axis on the Earth, from one end of the latitudes to the other."""
    _, parallels = latitude_axis(axes)
    rows = parallels.sample()
    meridians = axes[index].meridians
    return parallels.radii(rows) * meridians.step if meridians else parallels.heights(rows)


def one_pixel_size(axes: Axes, index: int) -> float | None:
    """The length in metres of the pixels along an axis on the Earth, or None if it varies too much."""
    sizes = pixel_sizes(axes, index)
    least, most = float(sizes.min()), float(sizes.max())
    return (least + most) / 2 if most - least <= _SAME_SIZE * most else None


def in_metres(axes: Axes, index: int, size: object) -> float | None:
    """The size in metres if it is a distance on the Earth, and otherwise None."""
    metres = size.in_units_of(METRE) if isinstance(size, Quantity) else None
    return metres if metres and is_on_earth(axes, index) else None
