"""The filters that undo a PSF: the Wiener-Butterworth back projector (Guo et al. 2020), and the Wiener filter."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from haloconv.base import limits
from haloconv.steps.weights.psf import reach_beyond
from haloconv.steps.weights.widths import full_widths
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape
from haloconv_workers.core.stencil import Stencil

_BUTTERWORTH_ORDER = 10
_WIENER_REACHES = 4
"""The Wiener filter is computed out to this many times the PSF's reach, and at least to `_LEAST_WIENER_REACH`."""
_LEAST_WIENER_REACH = 32


def _wiener_spectrum(adjoint: Stencil, grid: Shape, alpha: float) -> Array:
    import scipy.fft

    spectrum = scipy.fft.rfftn(adjoint.dense, grid)
    return spectrum / (np.abs(spectrum) ** 2 + alpha)


def _grid(least: Sequence[int]) -> Shape:
    import scipy.fft

    grid = tuple(scipy.fft.next_fast_len(length, real=True) for length in least)
    if math.prod(grid) > 2 * limits.WEIGHTS:
        raise JobError("the PSF is too large to invert.", "Crop it, or use the algorithm accelerated.")
    return grid


def wiener_butterworth(adjoint: Stencil, alpha: float) -> Stencil:
    """The Wiener-Butterworth back projector.

    It has the shape of the PSF's adjoint, and sums to 1. Its cutoff is at 1 over the PSF's full width.
    """
    import scipy.fft

    grid = _grid([length + max(length // 2, 32) for length in adjoint.shape])
    frequencies = np.ix_(*map(np.fft.fftfreq, grid[:-1]), np.fft.rfftfreq(grid[-1]))
    q = functools.reduce(np.add, ((f * width) ** 2 for f, width in zip(frequencies, full_widths(adjoint.dense))))
    spectrum = _wiener_spectrum(adjoint, grid, alpha) / np.sqrt(1 + q**_BUTTERWORTH_ORDER)
    weights = scipy.fft.irfftn(spectrum, grid)[tuple(map(slice, adjoint.shape))]
    return Stencil(adjoint.axes, adjoint.anchor, [weights / weights.sum()])


def wiener(adjoint: Stencil, alpha: float, tolerance: float) -> Stencil:
    """The Wiener filter, which sums to 1.

    Along each axis, it ends where an edge in the image changes its result by less than `tolerance`.
    """
    import scipy.fft

    reaches = [max(_WIENER_REACHES * (length // 2), _LEAST_WIENER_REACH) for length in adjoint.shape]
    grid = _grid([2 * reach + 1 for reach in reaches])
    weights = scipy.fft.irfftn(_wiener_spectrum(adjoint, grid, alpha), grid)
    weights = np.roll(weights, [n // 2 - anchor for n, anchor in zip(grid, adjoint.anchor)], range(len(grid)))
    anchors = []
    for axis, length in enumerate(grid):
        planes = np.abs(weights.sum(tuple(other for other in range(len(grid)) if other != axis)))
        reach = min(max(reach_beyond(planes, length // 2, tolerance), adjoint.shape[axis] // 2), reaches[axis])
        anchors.append(reach)
    weights = weights[tuple(slice(n // 2 - reach, n // 2 + reach + 1) for n, reach in zip(grid, anchors))]
    return Stencil(adjoint.axes, tuple(anchors), [weights / weights.sum()])
