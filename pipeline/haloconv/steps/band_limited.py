"""Weights whose Fourier transform is a Gaussian's, however narrow that is.

A sampled Gaussian under a pixel wide has the wrong width. These weights are the inverse transform of the analytic
one instead. They have a long tail that alternates in sign, and so matters only near the Nyquist frequency. A smooth
taper ends it, which leaves the lower frequencies as they were.
"""

from __future__ import annotations

import math

import numpy as np

from haloconv_workers.core.layout import Array

_SIGMAS = 5.5
_RESOLVED_VARIANCE = 3.3
"""A variance in square pixels. With this much in every direction, the transform is under 1e-7 at Nyquist."""
_TAPER = 4.0
"""The taper's width, in pixels."""
_TAIL = 24
"""How much of the tail is kept, in pixels. The taper lies in its middle."""
_NOISE = 1e-13
"""Weights under this share of the greatest are the transform's rounding."""


def _has_tail(covariance: Array) -> bool:
    return bool(np.linalg.eigvalsh(covariance)[0] < _RESOLVED_VARIANCE)


def _taper(offsets: Array) -> Array:
    middle = offsets[-1] - _TAIL / 2
    return np.array([math.erfc((abs(offset) - middle) / _TAPER) / 2 for offset in offsets])


def band_limited_shape(covariance: Array) -> tuple[int, int]:
    tail = _TAIL if _has_tail(covariance) else 0
    rows, columns = (2 * (math.ceil(_SIGMAS * math.sqrt(variance)) + tail) + 1 for variance in covariance.diagonal())
    return rows, columns


def band_limited_gaussian(covariance: Array) -> Array:
    """2D weights that sum to 1. The covariance is in square pixels."""
    if not covariance.any():
        return np.ones((1, 1))
    shape = band_limited_shape(covariance)
    offsets = [np.arange(length) - length // 2 for length in shape]
    grid = [length + 8 * _TAIL for length in shape]
    u, v = np.ix_(*map(np.fft.fftfreq, grid))
    spread = covariance[0, 0] * u**2 + 2 * covariance[0, 1] * u * v + covariance[1, 1] * v**2
    weights = np.fft.ifft2(np.exp(-2 * math.pi**2 * spread)).real[np.ix_(*offsets)]
    weights[np.abs(weights) < _NOISE * weights.max()] = 0
    if abs(covariance[0, 1]) <= _NOISE * covariance.trace():
        # A beam along the axes is separable, and its weights must be so exactly for the quick method to apply.
        weights = np.outer(weights[:, shape[1] // 2], weights[shape[0] // 2])
    if _has_tail(covariance):
        weights *= np.outer(_taper(offsets[0]), _taper(offsets[1]))
    return weights / weights.sum()
