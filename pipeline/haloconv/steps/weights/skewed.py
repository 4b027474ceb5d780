"""Finds out how the planes of a PSF lie on a skewed stack. Raises JobError."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from haloconv.axes.axis import Axes, label, skewed_axis
from haloconv.axes.per_axis import step_in_columns
from haloconv.axes.units import Quantity
from haloconv_workers.core.errors import JobError


class SkewedPlanes(NamedTuple):
    """The planes of a PSF on a skewed stack."""

    order: list[int]
    """The volume's axes of the planes, of the rows, and of the columns along which the planes are shifted."""
    shear: float
    """The number of columns by which each plane lies further along in the sample than the one before."""
    upright: Axes
    """The volume's axes without the skew, and with the distance between the planes as their voxel size."""


def skewed_planes(axes: Axes, chosen: Sequence[int]) -> SkewedPlanes | None:
    """How a PSF on the `chosen` axes is skewed, or None if it doesn't reach across skewed planes."""
    if not (found := skewed_axis(axes)) or found[0] not in chosen:
        return None
    planes, skew = found
    rows = [axis for axis in chosen if axis not in (planes, skew.along)]
    if len(rows) != 1 or len(chosen) != 3:
        raise JobError(
            f"a PSF that reaches along the skewed axis {label(axes, planes)} needs the stack's three axes.",
            "Leave axes out, or put this step after deskew.",
        )
    step = axes[planes].spacing
    across = axes[planes]._replace(skew=None, spacing=step and Quantity(step.value * skew.sine, step.unit))
    upright = (*axes[:planes], across, *axes[planes + 1 :])
    return SkewedPlanes([planes, *rows, skew.along], step_in_columns(axes, planes) * skew.cosine, upright)
