"""Makes a PSF from a raw image of fluorescent beads. Raises ValueError."""

from __future__ import annotations

import numpy as np
import scipy.ndimage
import scipy.spatial

from haloconv.steps.weights.load import check_size
from haloconv_workers.core.layout import Array

_NORMAL_SPREAD = 1.4826
"""A normal distribution's standard deviation, in median absolute deviations."""
_LEAST_SIGNAL = 10
"""A bead's peak is at least so many times the noise."""
_NOISE_FLOOR = 3
_ISOLATION = 5
"""A bead is used if no other is within so many widths at half maximum."""
_CLUMP = 1.6
"""A spot that is so many times as bright as the median one is taken for several beads."""


def _noise(values: Array) -> float:
    return _NORMAL_SPREAD * float(np.median(np.abs(values - np.median(values))))


def _spots(signal: Array) -> tuple[Array, Array, Array]:
    """The centre of each bright spot, its height, and its width at half maximum along each axis."""
    # An opening in the plane removes hot pixels.
    plane = [1] * (signal.ndim - 2) + [min(2, n) for n in signal.shape[-2:]]
    smooth = scipy.ndimage.gaussian_filter(scipy.ndimage.grey_opening(signal, plane), 0.7)
    smooth -= np.median(smooth)
    if smooth.max() <= _LEAST_SIGNAL * _noise(smooth):
        raise ValueError("no bead stands out of the noise. Take a brighter image, or leave beads out.")
    labels, _ = scipy.ndimage.label(smooth > max(smooth.max() / 4, _LEAST_SIGNAL * _noise(smooth)))
    spots = []
    for number, box in enumerate(scipy.ndimage.find_objects(labels), 1):
        values = np.where(labels[box] == number, smooth[box], 0)
        core = np.maximum(values - values.max() / 2, 0)
        centre = np.add(scipy.ndimage.center_of_mass(core), [part.start for part in box])
        spots.append((centre, values.max(), np.ptp(np.argwhere(core), axis=0) + 1))
    centres, heights, widths = map(np.array, zip(*spots))
    # A piece of a brighter bead's ring or cone is no bead.
    tree = scipy.spatial.KDTree(scaled := centres / widths[heights.argmax()])
    near = tree.query_ball_point(scaled, _ISOLATION, np.inf)
    is_bead = heights >= [heights[others].max() / 2 for others in near]
    return centres[is_bead], heights[is_bead], widths[is_bead]


def _chosen_beads(signal: Array) -> tuple[Array, Array]:
    """The centres of the beads to average, and how far around them to go along each axis."""
    centres, heights, widths = _spots(signal)
    width = np.median(widths, axis=0)
    to_face = np.minimum(centres, np.subtract(signal.shape, 1) - centres)
    to_others = scipy.spatial.KDTree(centres / width).query(centres / width, [2], p=np.inf)[0][:, 0]
    is_whole = ((to_face >= width) | np.equal(signal.shape, 1)).all(axis=1)
    usable = is_whole & (to_others >= _ISOLATION) & (heights < _CLUMP * np.median(heights))
    if not usable.any():
        raise ValueError(
            f"none of its {len(centres)} beads lies alone and clear of the faces. Give an image of sparser beads."
        )
    reach = np.minimum(to_face[usable].max(axis=0), width * to_others[usable].min() / 2)
    return centres[usable], reach.astype(int)


def _mean_bead(signal: Array, centres: Array, reach: Array) -> Array:
    """Each bead is moved to the middle by a fraction of a voxel. Where a face cuts one, the others stand in."""
    shape = tuple(2 * reach + 1)
    check_size(shape)
    total = np.zeros(shape)
    count = np.zeros(shape)
    for centre in centres:
        nearest = np.rint(centre).astype(int)
        start = np.maximum(nearest - reach, 0)
        stop = np.minimum(nearest + reach + 1, signal.shape)
        place = tuple(map(slice, start - nearest + reach, stop - nearest + reach))
        total[place] += scipy.ndimage.shift(signal[tuple(map(slice, start, stop))], nearest - centre, mode="nearest")
        count[place] += 1
    return total / np.maximum(count, 1)


def psf_of_beads(image: Array) -> Array:
    """Without the camera's offset or the noise around it, centred, and cropped to what is left."""
    signal = image.astype(np.float64) - np.median(image)
    # Whole numbers have a coarse median. The mean of the background is finer.
    signal -= signal[np.abs(signal) <= max(_NOISE_FLOOR * _noise(signal), np.abs(signal).min())].mean()
    centres, reach = _chosen_beads(signal)
    bead = _mean_bead(signal, centres, reach)
    floor = _NOISE_FLOOR * _noise(scipy.ndimage.gaussian_filter(signal, 1)) / np.sqrt(len(centres))
    smooth = scipy.ndimage.gaussian_filter(bead, 1)
    labels, _ = scipy.ndimage.label(smooth > min(floor, smooth[tuple(reach)] / 2))
    is_kept = (labels == labels[tuple(reach)]) & (bead > 0)
    halves = np.abs(np.argwhere(is_kept) - reach).max(axis=0)
    return np.where(is_kept, bead, 0)[tuple(map(slice, reach - halves, reach + halves + 1))]
