"""Draws named weights on a volume's voxels: a disk, an annulus, a Gaussian, a computed PSF. Raises JobError."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from haloconv.axes import per_axis
from haloconv.axes.axis import label, named_axes, spatial
from haloconv.axes.units import Quantity
from haloconv.base import limits
from haloconv.steps.context import Context
from haloconv.steps.sampled_gaussian import FWHM_IN_SIGMAS
from haloconv.steps.weights.load import Loaded, check_size
from haloconv.steps.weights.optics import computed_psf
from haloconv.steps.weights.optics_settings import MICROMETRE, Optics
from haloconv.steps.weights.settings import EllipticalGaussian, WeightsSettings
from haloconv.steps.weights.skewed import skewed_planes
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_TRUNCATE = 4.0
_ON_THE_EDGE = 1e-9
"""A voxel whose distance is the radius, to within this share of it, lies inside."""

Size = float | Quantity


def _pixels(context: Context, chosen: Sequence[int], size: Size) -> list[float]:
    return [per_axis.in_pixels(context.axes, axis, size, context.volume) for axis in chosen]


def _offsets(reaches: Sequence[float]) -> list[Array]:
    """The voxels' offsets from the middle along each axis, shaped to broadcast."""
    halves = [math.floor(min(reach * (1 + _ON_THE_EDGE), limits.AXIS_LENGTH)) for reach in reaches]
    check_size(tuple(2 * half + 1 for half in halves))
    return list(np.ix_(*(np.arange(-half, half + 1.0) for half in halves)))


def _within(offsets: Sequence[Array], radii: Sequence[float]) -> Array:
    with np.errstate(over="ignore"):
        return sum((offset / max(radius, 1e-300)) ** 2 for offset, radius in zip(offsets, radii)) <= 1 + _ON_THE_EDGE


def _ring(context: Context, chosen: Sequence[int], inner: Size | None, outer: Size) -> Array:
    radii = _pixels(context, chosen, outer)
    offsets = _offsets(radii)
    inside = _within(offsets, radii)
    if inner is not None:
        inside &= ~_within(offsets, _pixels(context, chosen, inner))
    if not inside.any():
        raise JobError(f"no voxel lies beyond {inner} and within {outer}.", "Give the inner radius first, or widen it.")
    return inside


def _gaussian(context: Context, chosen: Sequence[int], spec: EllipticalGaussian) -> Array:
    if len(chosen) != 2:
        raise JobError("a rotated Gaussian lies in a plane.", "Give two axes.")
    major, minor = spec.fwhm
    if isinstance(major, Quantity) != isinstance(minor, Quantity):
        raise JobError("one width has a unit and the other has none.", "Give both with units, or both in pixels.")
    # Each sigma as a number of pixels along y and along x, which differ where pixels aren't square.
    (major_y, major_x), (minor_y, minor_x) = (
        [pixels / FWHM_IN_SIGMAS for pixels in _pixels(context, chosen, width)] for width in spec.fwhm
    )
    if min(major_y, major_x, minor_y, minor_x) < 1e-15:
        raise JobError("a width is 0.", "Give widths above 0.")
    cos, sin = math.cos(math.radians(spec.angle)), math.sin(math.radians(spec.angle))
    spreads = math.hypot(major_y * sin, minor_y * cos), math.hypot(major_x * cos, minor_x * sin)
    y, x = _offsets([_TRUNCATE * spread + 0.5 for spread in spreads])
    along = x * cos / major_x + y * sin / major_y
    across = y * cos / minor_y - x * sin / minor_x
    return np.exp(-0.5 * (along**2 + across**2))


def _microscope(context: Context, chosen: Sequence[int], optics: Optics) -> Array:
    """A microscope's PSF on the chosen axes. The optical axis is the one named z, or else the first of three."""
    if len(chosen) not in (2, 3):
        raise JobError("a computed PSF has two or three axes.", "Give that many with axes.")
    order = sorted(chosen, key=lambda axis: (str(context.axes[axis].name).lower() != "z", axis))
    shear = 0.0
    if skewed := skewed_planes(context.axes, chosen):
        order, shear = skewed.order, skewed.shear
        context = dataclasses.replace(context, axes=skewed.upright)
    voxel = []
    for axis in order:
        spacing = context.axes[axis].spacing
        if not (size := spacing and spacing.in_units_of(MICROMETRE)):
            raise JobError(
                f"optics needs a voxel size, and {context.volume} has no length for axis {label(context.axes, axis)}.",
                "Give input.voxel_size.",
            )
        voxel.append(size)
    extents = dict(zip(chosen, context.within("optics").pixels(optics, "extent", chosen)))
    volume = [context.axes[axis].length or limits.AXIS_LENGTH for axis in order]
    context.graph.corrects("0.3.0", "a computed PSF was cut off, so that its haze stayed in the result")
    psf = computed_psf(optics, voxel, volume, [extents[axis] for axis in order], shear)
    return psf.transpose([order.index(axis) for axis in chosen])


def draw_weights(context: Context, spec: WeightsSettings, listed: Sequence[int] | None) -> Loaded:
    """Draw named weights that sum to 1.

    They lie on the `listed` axes, or else on the last two spatial axes (three for optics).
    """
    chosen = spatial(context.axes)[-3 if spec.optics else -2 :] if listed is None else listed
    if not chosen:
        raise JobError("the array has no spatial axis.", "Say which to filter with axes.")
    if spec.optics is not None:
        values = _microscope(context, chosen, spec.optics)
    elif spec.gaussian is not None:
        values = _gaussian(context, chosen, spec.gaussian)
    else:
        values = _ring(context, chosen, *(spec.annulus or (None, spec.disk)))
    return Loaded(values / values.sum(), named_axes(None, len(chosen)), "the kernel", is_drawn=True)
