"""Finds the bright spots in a raw image of beads. Raises JobError."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.ndimage

from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_NORMAL_SPREAD = 1.4826
"""A normal distribution's standard deviation, in median absolute deviations."""
_LEAST_SIGNAL = 10
"""A spot's peak is at least so many times the noise."""
_BRIGHTEST_CLUMP = 16
"""Spots are found if they are up to so many times dimmer than the brightest, which may be a clump of beads."""
_DIM = 4
"""A spot is dim if the brightest is over so many times as high."""
_CLUMP_SIZE = 1.5
"""The bright spots are clumps if their cores have so many times the voxels of the dim ones'."""
_LOBE_SHARE = 0.5
"""A spot's rings, cones and side lobes have at most this share of its height."""
_LOBE_REACH = (5, 2.5, 2.5)
"""They have that share up to so many widths away along z, y and x, and then fade with the square of the distance."""
_CORE_REACH = 3
"""A spot's core is looked for within so many widths of the brightest spot."""


class Spots(NamedTuple):
    """One row for each spot. The widths are those at half maximum, along each axis."""

    centres: Array
    heights: Array
    widths: Array
    sizes: Array
    """The number of voxels above half maximum."""


def noise(values: Array) -> float:
    """The standard deviation of the values, without the few that stand out."""
    return _NORMAL_SPREAD * float(np.median(np.abs(values - np.median(values))))


def without_hot_pixels(signal: Array) -> Array:
    return scipy.ndimage.grey_opening(signal, [1] * (signal.ndim - 2) + [min(2, n) for n in signal.shape[-2:]])


def _core(smooth: Array, peak: Array, reach: Array) -> tuple[Array, Array]:
    """The voxels that are joined to a peak above half of its height: their positions, and their excess over that."""
    start = np.maximum(peak - reach, 0)
    excess = smooth[tuple(map(slice, start, peak + reach + 1))] - smooth[tuple(peak)] / 2
    labels, _ = scipy.ndimage.label(excess > 0)
    is_core = labels == labels[tuple(peak - start)]
    return np.argwhere(is_core) + start, excess[is_core]


def _without_specks(spots: Spots) -> Spots:
    """Dim spots are the beads if the bright ones are clumps. Otherwise they are specks of dirt."""
    is_dim = spots.heights < spots.heights.max() / _DIM
    if not is_dim.any() or np.median(spots.sizes[~is_dim]) > _CLUMP_SIZE * np.median(spots.sizes[is_dim]):
        return spots
    return Spots(*(column[~is_dim] for column in spots))


def find_spots(signal: Array) -> Spots:
    """The beads and the clumps of beads, from the brightest down. A piece of a brighter spot is not one itself."""
    smooth = scipy.ndimage.gaussian_filter(without_hot_pixels(signal), 0.7)
    smooth -= np.median(smooth)
    is_bright = smooth > max(smooth.max() / _BRIGHTEST_CLUMP, _LEAST_SIGNAL * noise(smooth))
    peaks = np.argwhere(is_bright & (smooth == scipy.ndimage.maximum_filter(smooth, 3)))
    if not len(peaks):
        raise JobError("no bead stands out of the noise.", "Take a brighter image, or leave beads out.")
    peaks = peaks[np.argsort(-smooth[tuple(peaks.T)], kind="stable")]
    heights = smooth[tuple(peaks.T)]
    width = np.ptp(_core(smooth, peaks[0], np.array(smooth.shape))[0], axis=0) + 1
    lobe_reach = width * _LOBE_REACH[-smooth.ndim :]
    is_taken = np.zeros(smooth.shape, bool)
    is_lobe = np.zeros(len(peaks), bool)
    spots = []
    for index, (peak, height) in enumerate(zip(peaks, heights)):
        if is_lobe[index] or is_taken[tuple(peak)]:
            continue
        positions, excess = _core(smooth, peak, _CORE_REACH * width)
        is_joined = is_taken[tuple(positions.T)].any()
        is_taken[tuple(positions.T)] = True
        if is_joined:
            continue
        centre = np.average(positions, 0, excess)
        spots.append((centre, height, np.ptp(positions, axis=0) + 1, len(positions)))
        squared_distances = (((peaks - centre) / lobe_reach) ** 2).sum(axis=1)
        is_lobe |= heights < _LOBE_SHARE * height / np.maximum(squared_distances, 1)
    return _without_specks(Spots(*map(np.array, zip(*spots))))
