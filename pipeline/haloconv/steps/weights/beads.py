"""Makes a PSF from a raw image of fluorescent beads. Raises JobError."""

from __future__ import annotations

import math

import numpy as np
import scipy.ndimage
import scipy.spatial

from haloconv.steps.context import BeadCounts
from haloconv.steps.weights.load import check_size
from haloconv.steps.weights.psf import trimmed
from haloconv.steps.weights.spots import Spots, find_spots, noise, without_hot_pixels
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array

_NOISE_FLOOR = 3
_ISOLATION = 5
"""A bead is used if no other is within so many widths at half maximum."""
_CLUMP = 1.6
"""A spot that is so many times as bright as the median one is taken for several beads."""
_LEAST_SATURATED = 10
"""A spot is saturated if so many of its voxels have the image's highest value."""
_FAR_SHARE = 0.15
"""The share of a plane, furthest from the beads, that gives its background."""
_BACKGROUND_SPREAD = 4
_HAZE_SIGMAS = (2, 4, 8)
"""The haze is smoothed in the plane by each of these in turn. The noise falls in proportion."""
_LEAST_SHARE = 0.1
_LOST_LIGHT = 0.005
"""The ends of an axis are left out where they hold at most this share of the light."""


def _is_off_seams(centres: Array, width: Array, seams: Array, columns: int) -> Array:
    """For each bead, True if none of its bright planes was rolled so that the camera's edge runs through it."""
    is_in_plane = np.abs(centres[:, :1] - np.arange(len(seams))) <= width[0]
    to_seam = np.abs((centres[:, 2:] - seams + columns / 2) % columns - columns / 2)
    return ~(is_in_plane & (to_seam < width[2])).any(axis=1)


def _is_saturated(spots: Spots, is_highest: Array) -> Array:
    """For each spot, True if its top is flat. `is_highest` marks the voxels that have the image's highest value."""
    around = scipy.spatial.KDTree(np.argwhere(is_highest))
    return around.query_ball_point(spots.centres, spots.widths.max(axis=1), return_length=True) >= _LEAST_SATURATED


def _chosen_beads(
    signal: Array, spots: Spots, is_saturated: Array, seams: Array | None
) -> tuple[Array, Array, Array, BeadCounts]:
    """The centres of the beads to average, how far to go around each, their median widths, and what was left out."""
    centres, heights, widths, _ = spots
    if is_saturated.all():
        raise JobError("the beads are saturated, which would make the PSF too wide.", "Take a dimmer image of them.")
    width = np.median(widths, axis=0)
    to_face = np.minimum(centres, np.subtract(signal.shape, 1) - centres)
    to_others = scipy.spatial.KDTree(centres / width).query(centres / width, [2], p=np.inf)[0][:, 0]
    is_whole = ((to_face >= width) | np.equal(signal.shape, 1)).all(axis=1)
    if seams is not None:
        is_whole &= _is_off_seams(centres, width, seams, signal.shape[2])
    is_apart = is_whole & (to_others >= _ISOLATION)
    usable = is_apart & ~is_saturated & (heights < _CLUMP * np.median(heights))
    counts = BeadCounts(*(int(own.sum()) for own in (usable, ~is_whole, is_whole & ~is_apart, is_apart & ~usable)))
    if not usable.any():
        raise JobError(
            f"no bead lies alone and clear of the edges; {len(centres)} stood out of the noise.",
            "Give an image of sparser beads."
            if seams is None
            else "Check the sign of input.skew.angle. If the beads' scan had another step than the stack's, give their "
            "voxel_size. If it moved the objective, give skewed: false. Otherwise give an image of sparser beads.",
        )
    reaches = np.minimum(width * to_others[:, None] / 2, signal.shape)
    if signal.ndim == 3:
        # The haze goes on along z, unless another bead lies above or below.
        in_plane = centres[:, 1:] / width[1:]
        to_beside = scipy.spatial.KDTree(in_plane).query(in_plane, [2], p=np.inf)[0][:, 0]
        is_alone = to_beside >= _ISOLATION
        reaches[is_alone, 0] = len(signal)
        reaches[is_alone, 1:] = np.minimum(width[1:] * to_beside[is_alone, None] / 2, signal.shape[1:])
    reaches = reaches[usable].astype(int)
    return centres[usable], np.minimum(reaches, to_face[usable].max(axis=0).astype(int)), width, counts


def _mean_bead(signal: Array, centres: Array, reaches: Array) -> tuple[Array, Array]:
    """The mean of the beads, and how many beads each of its voxels has.

    Each bead is moved to the middle by a fraction of a voxel. Where a face or a neighbour cuts one, others stand in.
    """
    middle = np.median(reaches, axis=0).astype(int)
    shape = tuple(2 * middle + 1)
    check_size(shape)
    total = np.zeros(shape)
    count = np.zeros(shape)
    for centre, reach in zip(centres, np.minimum(reaches, middle)):
        nearest = np.rint(centre).astype(int)
        start = np.maximum(nearest - reach, 0)
        stop = np.minimum(nearest + reach + 1, signal.shape)
        window = tuple(map(slice, start - nearest + middle, stop - nearest + middle))
        bead = signal[tuple(map(slice, start, stop))]
        total[window] += scipy.ndimage.shift(bead, nearest - centre, mode="nearest")
        count[window] += 1
    count = np.maximum(count, 1)
    return total / count, count


def _focal_planes(signal: Array, centres: Array, width: Array) -> Array:
    """The planes in which the beads are in focus. They show the noise, which a haze hides in the others."""
    if signal.ndim < 3:
        return signal
    focus, reach = round(np.median(centres[:, 0])), int(width[0] // 2)
    return signal[max(0, focus - reach) : focus + reach + 1]


def _background(values: Array) -> float:
    """Whole numbers have a coarse median. The mean of the values near the median is finer."""
    distances = np.abs(values - np.median(values))
    return float(values[distances <= max(_BACKGROUND_SPREAD * noise(values), distances.min())].mean())


def _subtract_background(signal: Array, centres: Array) -> None:
    """Subtract from each plane its level far from the beads. A camera's offset may drift from plane to plane."""
    plane = signal.shape[-2:]
    pixels = np.indices(plane).reshape(len(plane), -1).T
    distances = scipy.spatial.KDTree(centres[:, -2:]).query(pixels)[0].reshape(plane)
    is_far = distances >= np.quantile(distances, 1 - _FAR_SHARE)
    for index in np.ndindex(signal.shape[:-2]):
        signal[index] -= _background(signal[index][is_far])


def _smoothed(values: Array, sigma: float) -> Array:
    """The values smoothed by `sigma` in the plane, and by one voxel across it."""
    return scipy.ndimage.gaussian_filter(values, [*[1] * (values.ndim - 2), sigma, sigma][-values.ndim :])


def _above_noise(bead: Array, count: Array, dark: Array) -> Array:
    """The bead where it stands out of the noise, and around that its haze, smoothed as much as it needs to stand out.

    Each voxel of a haze lies under the noise, but together they may hold most of the light. `dark` shows the noise.
    """
    middle = tuple(n // 2 for n in bead.shape)

    def joined_to_middle(is_lit: Array) -> Array:
        labels, _ = scipy.ndimage.label(is_lit)
        return np.asarray(labels == labels[middle])

    smooth = _smoothed(bead, 1)
    floor = _NOISE_FLOOR * noise(_smoothed(dark, 1)) / np.sqrt(count)
    is_kept = joined_to_middle(smooth > np.minimum(floor, smooth[middle] / 2))
    psf = np.where(is_kept, bead, 0)
    # All beads share the error of a plane's background, and no smoothing in the plane lessens it.
    background_floor = _NOISE_FLOOR * noise(dark) / np.sqrt(_FAR_SHARE * np.prod(dark.shape[-2:]))
    for sigma in _HAZE_SIGMAS:
        share = _smoothed(~is_kept * 1.0, sigma)
        haze = _smoothed(np.where(is_kept, 0, bead), sigma) / np.maximum(share, _LEAST_SHARE)
        is_haze = joined_to_middle(is_kept | (haze > np.hypot(floor / sigma, background_floor))) & ~is_kept
        psf[is_haze] = haze[is_haze]
        is_kept |= is_haze
    return np.maximum(psf, 0)


def psf_of_beads(image: Array, seams: Array | None = None, is_highest: Array | None = None) -> tuple[Array, BeadCounts]:
    """The mean bead without the camera's offset or the noise around it, centred, and cropped to what is left.

    For planes that were rolled along their rows, `seams` has the position to which each one's ends have come, and
    `is_highest` marks the voxels that had the highest value before.
    """
    signal = image.astype(np.float64) - np.median(image)
    spots = find_spots(signal)
    is_saturated = _is_saturated(spots, image == image.max() if is_highest is None else is_highest)
    centres, reaches, width, counts = _chosen_beads(signal, spots, is_saturated, seams)
    _subtract_background(signal, spots.centres)
    psf = _above_noise(*_mean_bead(signal, centres, reaches), _focal_planes(signal, centres, width))
    return trimmed(psf, range(psf.ndim), _LOST_LIGHT), counts


def _rolled(stack: Array, shifts: Array) -> Array:
    """Each plane rolled along its rows by a shift with a fraction. Fourier's shift neither blurs nor lessens noise."""
    rolled = np.empty(stack.shape)
    columns = stack.shape[2]
    for plane, shift, out in zip(stack, shifts, rolled):
        spectrum = scipy.ndimage.fourier_shift(np.fft.rfft(plane.astype(np.float64)), (0, shift), columns)
        out[...] = np.fft.irfft(spectrum, columns)
    return rolled


def psf_of_skewed_beads(image: Array, shear: float) -> tuple[Array, BeadCounts]:
    """`psf_of_beads` for planes that each lie `shear` columns further along. The PSF is skewed as they are.

    The beads are found and averaged upright. Rolling the planes makes them so, and adds no area that lacks noise.
    """
    plane, _, column = np.unravel_index(without_hot_pixels(image.astype(np.float32)).argmax(), image.shape)
    # The brightest bead comes to the middle, since it may be the only one.
    shifts = (np.arange(len(image)) - plane) * shear + (image.shape[2] // 2 - column)
    is_highest = np.array([np.roll(own, round(shift), 1) for own, shift in zip(image == image.max(), shifts)])
    upright, counts = psf_of_beads(_rolled(image, shifts), shifts - 0.5, is_highest)
    return sheared(upright, shear), counts


def sheared(upright: Array, shear: float) -> Array:
    """An upright PSF as it appears in planes that each lie `shear` columns further along."""
    middle = len(upright) // 2
    margin = math.ceil(middle * abs(shear)) + 1
    check_size((*upright.shape[:2], upright.shape[2] + 2 * margin))
    wide = np.pad(upright, [(0, 0), (0, 0), (margin, margin)])
    back = (middle - np.arange(len(wide))) * shear
    is_lit = [scipy.ndimage.shift(own * 1.0, (0, shift), order=1) > 0 for own, shift in zip(wide > 0, back)]
    return trimmed(np.where(is_lit, np.maximum(_rolled(wide, back), 0), 0), [2], _LOST_LIGHT)
