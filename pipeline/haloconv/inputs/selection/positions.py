"""Where an axis's entries lie, by whatever its file says: a coordinate, a header, a transform or a voxel size."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haloconv.base import limits
from haloconv.inputs.conventions import fits_axes
from haloconv.inputs.conventions.cf_axes import is_longitude, unit_of
from haloconv.inputs.conventions.dates import Calendar
from haloconv.inputs.conventions.georeferencing import crs_unit
from haloconv.inputs.conventions.packing import decoded
from haloconv.inputs.model.description import Coordinate
from haloconv.inputs.model.image import Image
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_TURN = 360


class Positions(NamedTuple):
    values: Array
    """Those of the entries' centres."""
    unit: str | None
    calendar: Calendar | None = None
    """Set if they are dates."""
    is_longitude: bool = False
    velocities: Array | None = None
    """The same positions in m/s, on a spectral axis whose line has a known rest frequency or wavelength."""


def _of_coordinate(coordinate: Coordinate) -> Positions | None:
    values = decoded(coordinate.read(), coordinate.attributes)
    unit = unit_of(coordinate)
    if values.dtype.kind == "M":
        values = (values - np.datetime64("1970-01-01")) / np.timedelta64(1, "s")
        return Positions(values, None, Calendar("seconds since 1970-01-01", "proleptic_gregorian"))
    if values.dtype.kind == "m":
        return Positions(values / np.timedelta64(1, "s"), "s")
    if values.dtype.kind not in "iuf":
        return None
    if unit and " since " in unit:
        return Positions(values, None, Calendar(unit, str(coordinate.attributes.get("calendar", "standard")).lower()))
    return Positions(values, unit, None, is_longitude(coordinate))


def _on_map(image: Image, axis: int, indices: Array) -> Positions | None:
    georeference = image.description.georeference
    if not georeference or not georeference.transform or axis not in (georeference.row_axis, georeference.column_axis):
        return None
    a, b, c, d, e, f = georeference.transform
    if b or d:
        raise JobError("the map is rotated, so its coordinates vary along both axes.", "Select by index.")
    is_across = axis == georeference.column_axis
    values = c + a * (indices + 0.5) if is_across else f + e * (indices + 0.5)
    unit = crs_unit(georeference.crs) if georeference.crs else None
    if unit is None or unit.value != 1:
        return Positions(values, None)
    return Positions(values, unit.unit, None, is_across and unit.unit == "degree")


def _placed(image: Image, axis: int, indices: Array) -> Positions | None:
    """Without an origin in the file, the first voxel's centre is at 0."""
    spacing = image.axes[axis].spacing
    if image.placement and (scale := image.placement.scale[axis]):
        # A job's own voxel size stretches the whole ruler.
        stretch = spacing.value / abs(scale) if spacing else 1
        return Positions((image.placement.translation[axis] + scale * indices) * stretch, spacing and spacing.unit)
    return Positions(spacing.value * indices, spacing.unit) if spacing else None


def turns_added(image: Image, axis: int) -> Array | None:
    """The degrees to add to each selected longitude, so that they run on evenly across the axis's stored ends.

    The result stays under 360 degrees: a selection from 331 to 29 runs from -29 to 29.
    """
    positions = positions_along(image, axis) if axis in image.turned else None
    if positions is None or not positions.is_longitude:
        return None
    stored = positions.values[list(image.indices(axis))].astype(np.float64)
    unwrapped = np.unwrap(stored, period=_TURN)
    return _TURN * (np.round((unwrapped - stored) / _TURN) - (unwrapped.max() >= _TURN))


def positions_along(image: Image, axis: int) -> Positions | None:
    """Raises JobError."""
    if coordinate := image.description.along(axis):
        return _of_coordinate(coordinate)
    length = image.array.shape[axis]
    if length > limits.COORDINATES:
        raise JobError(f"this axis has over {limits.COORDINATES:,} entries.", "Select by index.")
    indices = np.arange(length, dtype=np.float64)
    header = image.description.fits
    if header and (world := fits_axes.world_values(header.by_keyword(), len(image.axes) - axis, indices)):
        return Positions(*world, velocities=fits_axes.velocities(header.by_keyword(), len(image.axes) - axis, world[0]))
    return _on_map(image, axis, indices) or _placed(image, axis, indices)
