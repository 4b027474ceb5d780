"""Where an image's first voxel lies, in the formats that place an image by one corner and a voxel size."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from haloconv.axes.units import Quantity, lookup_unit
from haloconv.inputs.model.image import Image

ORIGIN = "origin"
"""The key among a description's extras. Its value has the first voxel's centre along each axis, or None."""
VOXELS = "voxel"
"""The unit of an origin that the file counts in voxels. Such an origin follows a corrected voxel size."""


def position(value: Any, unit: object) -> Quantity | None:
    """A position as a file states it. The result is None if the value is no finite number, or the unit is unknown."""
    try:
        # NumPy prints a float32 as the shortest decimal that gives it, which is the position that was meant.
        number = float(str(value))
    except ValueError:
        return None
    return Quantity(number, str(unit)) if math.isfinite(number) and lookup_unit(str(unit)) else None


def origin_entry(positions: Iterable[Quantity | None]) -> dict[str, Any]:
    """The entry of a description's extras for these positions, one for each axis. An origin of 0 needs none."""
    origin = tuple(positions)
    return {ORIGIN: origin} if any(start and start.value for start in origin) else {}


def level_shift(factor: float) -> float:
    """How far a coarse level's first centre lies from the full level's, in voxels of the full level."""
    return (factor - 1) / 2


def stored_origin(image: Image, axis: int) -> float:
    """The first stored voxel's centre along an axis, in units of the voxel size. It is 0 if it is not known."""
    origin = image.description.extras.get(ORIGIN)
    if not origin or not (start := origin[axis]):
        return 0.0
    if start.unit == VOXELS:
        return float(start.value)
    spacing = image.axes[axis].spacing
    return (spacing and start.in_units_of(spacing)) or 0.0


def selected_origin(image: Image, axis: int) -> Quantity | None:
    """The first selected voxel's centre along an axis. The result is None if the axis has no voxel size."""
    spacing = image.axes[axis].spacing
    return spacing and Quantity((stored_origin(image, axis) + image.indices(axis)[0]) * spacing.value, spacing.unit)


def has_origin_in_lengths(image: Image) -> bool:
    """Whether an image has an origin, and a length as the voxel size of each axis along which that is not 0."""
    origin = image.description.extras.get(ORIGIN, ())
    sizes = [axis.spacing for axis, start in zip(image.axes, origin) if start and start.value]
    return bool(sizes) and all(size and size.in_units_of(Quantity(1, "m")) for size in sizes)
