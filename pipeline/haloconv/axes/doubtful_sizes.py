"""Voxel sizes that are kept and written like any other, but that not every step may rely on.

A size that the job gives replaces the file's, and so ends the doubt.
"""

from __future__ import annotations

from haloconv.axes.axis import Axes
from haloconv.axes.units import Quantity

_PLACEHOLDERS = (Quantity(1, "um"), Quantity(1, "angstrom"))
"""The sizes that programs for light and for electron microscopy write for an image that has no calibration."""


class AssumedSize(Quantity):
    """A size that a file's format implies where the file states none."""


class PlaceholderSize(AssumedSize):
    """A size of one unit that a file states for every axis."""


class ObliqueSize(Quantity):
    """The size along an axis that is not at right angles to the others."""


def with_placeholders_marked(axes: Axes) -> Axes:
    """Mark the spatial voxel sizes as placeholders if all are exactly 1 um, or all are exactly 1 angstrom."""
    sizes = {i: axis.spacing for i, axis in enumerate(axes) if axis.kind == "space" and axis.spacing}
    is_placeholder = any(all(size.in_units_of(unit) == 1 for size in sizes.values()) for unit in _PLACEHOLDERS)
    if not is_placeholder or any(isinstance(size, ObliqueSize) for size in sizes.values()):
        return axes
    return tuple(axis.with_spacing(PlaceholderSize(*sizes[i])) if i in sizes else axis for i, axis in enumerate(axes))
