"""Finds out how the planes of a PSF lie on a skewed stack, and makes an upright PSF lie so. Raises JobError."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.axes.axis import Axes, label, skewed_axis
from haloconv.axes.per_axis import step_in_columns
from haloconv.axes.units import Quantity
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.stencil import Weights

_BRIGHT = 0.2
"""A PSF's slant is that of the part that lies above this share of its peak."""
_LEAST_SLANT = 0.5
"""A PSF that was scanned as the stack was has at least this share of the stack's slant."""
_VISIBLE_SHIFT = 0.5
"""A slant shows if it shifts the bright planes by so many columns, as a standard deviation."""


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


def skewed_psf(upright: Weights, planes: SkewedPlanes, chosen: Sequence[int]) -> Weights:
    """The image that an upright PSF on the `chosen` axes has in the stack. It keeps its sum."""
    # It imports parts of SciPy that take long to load.
    from haloconv.steps.weights.beads import sheared

    if upright.dtype.kind == "c" or upright.min() < 0 or not upright.any():
        raise JobError("only a PSF can be skewed, and this kernel is complex, negative or 0.", "Leave skewed out.")
    order = list(map(chosen.index, planes.order))
    slanted = sheared(upright.transpose(order), planes.shear).transpose(np.argsort(order))
    scaled: Weights = slanted * (upright.sum() / slanted.sum())
    return scaled


def slant_faults(psf: Weights, planes: SkewedPlanes, chosen: Sequence[int], name: str) -> Iterator[JobError]:
    """Yield a fault if a PSF doesn't slant as a point does in the stack, by `shear` columns back in each plane."""
    side = np.abs(psf).transpose(list(map(chosen.index, planes.order))).max(axis=1)
    bright = np.maximum(side - _BRIGHT * side.max(), 0)
    if not bright.any():
        return
    (plane_variance, covariance), _ = np.cov(np.indices(side.shape).reshape(2, -1), aweights=bright.ravel(), ddof=0)
    if abs(planes.shear) * np.sqrt(plane_variance) < _VISIBLE_SHIFT:
        return
    slant = covariance / plane_variance
    if slant / -planes.shear < _LEAST_SLANT:
        yield JobError(
            f"{name} was not scanned as the stack was: it moves by {slant:z.2f} pixels from plane to plane, and a "
            f"point in the stack by {-planes.shear:.2f}.",
            "The sign of input.skew.angle may be wrong, or the axis in input.skew.along. "
            "If the PSF was scanned with the objective or is deskewed, give skewed: false. "
            "If its scan had another step, give its voxel_size. skewed: true uses it as it is.",
        )
