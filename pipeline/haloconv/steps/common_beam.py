"""Finds the smallest beam to which all of several beams can be smoothed."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from haloconv.inputs.conventions.beams import SIGMA_A_FWHM, Beam
from haloconv_workers.core.layout import Array

_SEARCHES = 3
"""How often the search starts afresh. A simplex can stall on a ridge, where two beams both touch the ellipse."""
_SAME_AREA = 1e-7
"""Areas that differ by less than this share are equal."""


def _shape(stretch: Array) -> Array:
    """A covariance of determinant 1. Each pair of numbers gives another, and (0, 0) gives a circle."""
    along, across = stretch
    mean = math.sqrt(1 + along**2 + across**2)
    return np.array([[mean + along, across], [across, mean - along]])


def _least_scale(shape: Array, covariances: Array) -> float:
    """The least factor by which a shape holds all the covariances: their greatest eigenvalue relative to it."""
    relative = np.linalg.inv(shape) @ covariances
    (a, b), (c, d) = relative.transpose(1, 2, 0)
    return float(np.max((a + d) / 2 + np.sqrt(np.maximum((a - d) ** 2 / 4 + b * c, 0))))


def common_beam(beams: Collection[Beam]) -> Beam:
    """The beam of least area that holds each of these."""
    import scipy.optimize

    largest = max(beams, key=lambda beam: beam.major * beam.minor)
    area = largest.major * largest.minor * SIGMA_A_FWHM**2
    covariances = np.array([beam.covariance() for beam in beams]) / area
    start = largest.covariance() / area
    if _least_scale(start, covariances) <= 1 + _SAME_AREA:
        return largest
    stretch = np.array([(start[0, 0] - start[1, 1]) / 2, start[0, 1]])
    for _ in range(_SEARCHES):
        options = {"initial_simplex": stretch + np.array([[0, 0], [0.1, 0], [0, 0.1]]), "xatol": 1e-9, "fatol": 1e-12}
        stretch = scipy.optimize.minimize(
            lambda trial: _least_scale(_shape(trial), covariances), stretch, method="Nelder-Mead", options=options
        ).x
    shape = _shape(stretch)
    variances, directions = np.linalg.eigh(shape * _least_scale(shape, covariances) * area)
    # The last digits differ between machines, and would make another job there.
    minor, major = (float(f"{math.sqrt(variance) / SIGMA_A_FWHM:.6g}") for variance in variances)
    angle = math.degrees(math.atan2(*directions[:, 1]))
    return Beam(major, minor, round((angle + 90) % 180 - 90, 4) if major > minor else 0.0)
