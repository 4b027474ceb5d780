"""The treatments of a measured PSF, and the faults that it may have. Raises JobError."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from haloconv.steps.weights.load import check_size
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Shape
from haloconv_workers.core.stencil import Weights

_MOST_NOISE = 0.25
"""The largest share of a PSF's sum that may be noise."""
_MOST_BACKGROUND = 0.5
"""The largest share of a PSF's sum that may be background."""
_FEWEST_VOXELS = 25
"""Smaller weights are not taken for a PSF."""
_DEEPEST_DIP = 0.1
"""How far a PSF may fall below zero, as a share of its peak's height."""
_LEAST_PEAK = 8
"""A PSF's peak is over this many times its noise."""
_MOST_BRIGHT = 0.1
"""The largest share of a PSF's voxels that may lie above half of its peak."""


def without_background(weights: Weights, level: float | str) -> tuple[Weights, float]:
    """Subtract a background and clip at zero.

    Returns the weights, and an estimate of the sum of the noise in them. The noise that stays above the background is
    as much as the clipping removed below it.
    """
    if level == "border":
        inner = np.zeros(weights.shape, bool)
        inner[tuple(slice(1, -1) if n > 2 else slice(None) for n in weights.shape)] = True
        level = float(np.median(weights[~inner] if not inner.all() else weights))
    level = float(np.median(weights) if level == "median" else level)
    if weights.max() <= level:
        raise JobError(f"nothing is left of the kernel above a background of {level:g}.", "Give a lower one.")
    return np.maximum(weights - level, 0), float(np.maximum(min(level, np.median(weights)) - weights, 0).sum())


def _peak(weights: Weights) -> list[float]:
    """The middle of the highest values, since a saturated peak is flat."""
    return [float(indices.mean()) for indices in np.nonzero(weights == weights.max())]


def _centroid(weights: Weights) -> list[float]:
    if weights.min() < 0 or not weights.any():
        raise JobError("a kernel with negative values, or none but zero, has no centroid.", "Use the peak.")
    others = [tuple(a for a in range(weights.ndim) if a != axis) for axis in range(weights.ndim)]
    return [float(np.average(np.arange(n), weights=weights.sum(rest))) for n, rest in zip(weights.shape, others)]


def centre_of(weights: Weights, on: str) -> list[float]:
    """The position of the peak or of the centroid."""
    return (_peak if on == "peak" else _centroid)(weights)


def middle_of(weights: Weights) -> list[float]:
    """The position that stands for no shift.

    An even length has two customs: voxel n // 2, as in an FFT, or the edge before it, as in an oversampled PSF. The
    one that is nearer to the bright part of the weights holds.
    """
    sizes = np.abs(weights)
    bright = _centroid(np.maximum(sizes - sizes.max() / 2, 0)) if sizes.any() else weights.shape
    return [(n - 1) / 2 if index < n // 2 - 0.25 else n // 2 for index, n in zip(bright, weights.shape)]


def centred(weights: Weights, on: str) -> Weights:
    """The weights padded with zeros to odd lengths, with the voxel nearest the peak or centroid in the middle."""
    centre = [math.floor(c + 0.5) for c in centre_of(weights, on)]
    widths = [(max(0, n - 1 - 2 * c), max(0, 2 * c - n + 1)) for c, n in zip(centre, weights.shape)]
    check_size(tuple(n + sum(width) for n, width in zip(weights.shape, widths)))
    return np.pad(weights, widths)


def resampled(weights: Weights, ratios: Sequence[float], middle: Sequence[float]) -> Weights:
    """Resample to voxels `ratios` times as long. Each gets the weight that falls in it, so the sum is kept.

    The position `middle` comes to lie in the centre of the middle voxel.
    """
    from scipy.interpolate import PchipInterpolator

    reaches = [max(index, n - 1 - index) + 0.5 for index, n in zip(middle, weights.shape)]
    halves = [math.ceil(reach / ratio - 0.5 - 1e-9) for reach, ratio in zip(reaches, ratios)]
    check_size(tuple(max(n, 2 * half + 1) for n, half in zip(weights.shape, halves)))
    for axis, (n, ratio, half) in enumerate(zip(weights.shape, ratios, halves)):
        if ratio != 1 and n > 1:
            edges = np.arange(n + 1) - middle[axis] - 0.5
            running = np.insert(np.cumsum(weights, axis), 0, 0, axis)
            wanted = np.clip((np.arange(-half, half + 2) - 0.5) * ratio, edges[0], edges[-1])
            shares = np.diff(PchipInterpolator(edges, running, axis)(wanted), axis=axis)
            weights = np.maximum(shares, 0) if weights.min() >= 0 else shares
    return weights


def cropped(weights: Weights, shape: Shape) -> Weights:
    """The middle part of the weights, no larger than `shape`."""
    sizes = map(min, shape, weights.shape)
    return weights[tuple(slice(n // 2 - k // 2, n // 2 - k // 2 + k) for n, k in zip(weights.shape, sizes))]


def reach_beyond(sizes: Weights, middle: int, share: float) -> int:
    """The least distance from the middle, beyond which the sizes sum to at most `share`."""
    by_distance = np.bincount(np.abs(np.arange(len(sizes)) - middle), sizes)
    beyond = np.cumsum(by_distance[::-1])[::-1]
    return max(0, int(np.count_nonzero(beyond > share)) - 1)


def trimmed(weights: Weights, axes: Sequence[int], share: float) -> Weights:
    """Cut both ends off each of `axes`, as far as the ends together hold at most this share of the sum."""
    shape = list(weights.shape)
    for axis in axes:
        planes = weights.sum(tuple(other for other in range(weights.ndim) if other != axis))
        shape[axis] = 2 * reach_beyond(planes, len(planes) // 2, share * planes.sum()) + 1
    return cropped(weights, tuple(shape))


def normalised(weights: Weights) -> Weights:
    if abs(weights.sum()) <= 1e-12 * np.abs(weights).sum():
        raise JobError("the kernel sums to zero, so it can't be scaled to sum to 1.", "Leave normalize out.")
    scaled: Weights = weights / weights.sum()
    return scaled


def as_psf(weights: Weights) -> Weights:
    """The weights scaled to sum to 1. Negative values are refused, unless they are only rounding."""
    if weights.dtype.kind == "c" or weights.min() < -1e-6 * weights.max() or weights.max() <= 0:
        raise JobError("a PSF must be real, positive somewhere and nowhere negative.", "Clip it with background: 0.")
    return normalised(np.maximum(weights, 0))


def noise_faults(weights: Weights, noise: float, name: str) -> Iterator[JobError]:
    """Yield a fault if much of a PSF is noise. `noise` is the sum that stayed when the background was subtracted."""
    if noise > _MOST_NOISE * np.abs(weights).sum():
        yield JobError(
            f"{name} is about {min(1, noise / weights.sum()):.0%} noise once its background is subtracted.",
            "Give beads: true in place of background, or a smaller crop.",
        )


def looks_like_psf(weights: Weights) -> bool:
    """Tell if the weights have one peak, well above the rest."""
    if weights.dtype.kind == "c" or weights.size < _FEWEST_VOXELS:
        return False
    level = float(np.median(weights))
    rise = weights.max() - level
    noise = float(np.median(np.abs(weights - level)))
    is_positive = weights.min() >= -_DEEPEST_DIP * rise
    is_narrow = (weights > level + rise / 2).mean() <= _MOST_BRIGHT
    return bool(is_positive and is_narrow and rise > _LEAST_PEAK * noise)


def background_faults(weights: Weights, name: str) -> Iterator[JobError]:
    level = float(np.median(weights))
    if weights.ndim == 3:
        # A widefield PSF's haze leaves its focal plane dark. A camera's offset doesn't.
        level = min(level, float(np.median(weights[round(_peak(weights)[0])])))
    if (share := level * weights.size / weights.sum()) > _MOST_BACKGROUND:
        yield JobError(
            f"{name} is mostly background: its median level of {level:g} is {share:.0%} of its sum.",
            "Give beads: true for an image of beads, background: median, or background: 0 to use it as it is.",
        )


def centring_faults(weights: Weights, name: str) -> Iterator[JobError]:
    """Yield a fault if a PSF would shift the result.

    A ring or a pair of lobes has its peak off centre, but shifts nothing, since its bright part is centred.
    """

    def offsets(position: Sequence[float]) -> list[float]:
        return [index - n // 2 for index, n in zip(position, weights.shape)]

    of_peak = offsets(_peak(weights))
    of_bright_part = offsets(_centroid(np.maximum(weights - (weights.max() + np.median(weights)) / 2, 0)))
    if min(max(map(abs, of_peak)), max(map(abs, of_bright_part))) > 1:
        yield JobError(
            f"{name} is off centre: its peak lies [{', '.join(f'{o:g}' for o in of_peak)}] voxels from the middle, "
            "which shifts the result.",
            "Give center: peak, or center: middle to keep the shift.",
        )
