"""Measures a PSF's full widths at half maximum."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv.axes.axis import Axes, skewed_axis
from haloconv.axes.units import Quantity
from haloconv.steps.weights.skewed import skewed_planes
from haloconv_workers.core.layout import Array


def _half_width(line: Array) -> float:
    """The distance at which a line has fallen to half of its first value."""
    line = np.append(line, 0.0)
    below = int(np.argmax(line <= line[0] / 2))
    return float(below - (line[0] / 2 - line[below]) / (line[below - 1] - line[below]))


def full_widths(psf: Array) -> list[float]:
    """The PSF's full width at half maximum, along each axis through its peak."""
    peak = np.unravel_index(np.argmax(psf), psf.shape)
    lines = [psf[(*peak[:axis], slice(None), *peak[axis + 1 :])] for axis in range(psf.ndim)]
    return [_half_width(line[middle:]) + _half_width(line[middle::-1]) for line, middle in zip(lines, peak)]


def upright_widths(
    psf: Array, axes: Axes, chosen: Sequence[int]
) -> tuple[tuple[float, ...] | None, tuple[Quantity | None, ...]]:
    """The widths in voxels of a PSF on the `chosen` axes, and the sizes of those voxels.

    In a skewed stack the PSF leans, and its width across the planes is taken along that lean. Weights that are no PSF
    have no widths.
    """
    if psf.dtype.kind == "c" or not psf.max() > 0:
        return None, ()
    widths = full_widths(psf)
    skew = skewed_axis(axes)
    if skew and len(chosen) == 3 and skew[1].along in chosen and (skewed := skewed_planes(axes, chosen)):
        planes, _, columns = map(list(chosen).index, skewed.order)
        widths[planes] = full_widths(psf.max(columns, keepdims=True))[planes]
        axes = skewed.upright
    return tuple(widths), tuple(axes[axis].spacing for axis in chosen)
