"""Measures what a sample holds: how far its structure stands out of the noise, and whether that noise is white.

A sample is an array with NaN for its holes. Its axes of length 1 are ignored.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from haloconv_workers.core.layout import Array

_LEAST_CONTRASTS = {64: 2, 512: 16}
"""Structure is measured between the means of cells of about 64 voxels, and of 512.

For each size, the cells of a sample with structure differ by over this many times the variance that noise would give.
A dim, smooth specimen shows only in the larger cells.
"""
_ORDER = 4
"""Differences of this order leave the noise, and next to nothing of a blurred specimen."""
_LEAST_ROUGHNESS = 0.82
"""Noise is white if its differences between neighbours are at least this share of those between every other voxel.

The share is 1 for independent voxels, and this where neighbours have a correlation of about 0.2.
"""
_QUIET_SHARE = 0.25
_QUIET_SIDE = 7
"""The quiet parts of a sample are that share of its voxels, judged by a box of this side around each."""


def _mean(values: Array) -> float:
    """The mean without the holes, or 0 if there is nothing else."""
    valid = values[~np.isnan(values)]
    return float(valid.mean()) if valid.size else 0.0


def _differences(values: Array, axes: Sequence[int]) -> Array:
    """The differences along each axis in turn."""
    for axis in axes:
        values = np.diff(values, axis=axis)
    return values


def _cell_means(values: Array, sides: Sequence[int]) -> Array:
    whole = values[tuple(slice(length - length % side) for length, side in zip(values.shape, sides))]
    cells = whole.reshape([n for length, side in zip(whole.shape, sides) for n in (length // side, side)])
    within = tuple(range(1, cells.ndim, 2))
    counts = (~np.isnan(cells)).sum(within)
    # A cell that is mostly holes would be noisier than the others.
    return np.nansum(cells, within) / np.where(2 * counts > np.prod(sides), counts, np.nan)


def structure(sample: Array) -> float:
    """The variance of the sample's structure, or 0 if that doesn't stand out of the noise."""
    values = np.atleast_1d(sample.squeeze()).astype(np.float64)
    # Differences along two axes cancel a slope, and a camera's pattern of rows or columns.
    pairs = itertools.combinations(range(values.ndim), min(2, values.ndim))
    between_voxels = {axes: _mean(_differences(values, axes) ** 2) for axes in pairs}
    variances = [0.0]
    for cell_voxels, least_contrast in _LEAST_CONTRASTS.items():
        side = round(cell_voxels ** (1 / values.ndim))
        sides = [max(1, min(side, length // 2)) for length in values.shape]
        cells = _cell_means(values, sides)
        for axes, noise in between_voxels.items():
            between_cells = _mean(_differences(cells, axes) ** 2)
            from_noise = noise / math.prod(sides)
            if between_cells > least_contrast * from_noise:
                variances.append(between_cells - from_noise)
    return max(variances)


def _roughness(values: Array, axis: int, distance: int) -> Array:
    """The sizes of the differences between voxels that lie this far apart. The axis comes first in the result."""
    lines = np.moveaxis(values, axis, 0)
    for _ in range(_ORDER):
        lines = lines[distance:] - lines[:-distance]
    return np.abs(lines)


def _is_quiet(roughness: Array) -> Array:
    """Mark the voxels whose surroundings are the least rough. Holes and constant regions don't count."""
    # Importing SciPy would delay the start of every command.
    from scipy import ndimage

    is_rough = roughness > 0
    if not is_rough.any():
        return is_rough
    sums = ndimage.uniform_filter(np.where(is_rough, roughness, 0), _QUIET_SIDE)
    counts = ndimage.uniform_filter(is_rough.astype(np.float64), _QUIET_SIDE)
    around = np.divide(sums, counts, out=np.full(sums.shape, np.inf), where=is_rough)
    is_quiet: Array = around <= np.quantile(around[is_rough], _QUIET_SHARE)
    return is_quiet


def _is_white_along(noise: Array, axis: int) -> bool:
    """Tell if the noise is white along an axis. Bright, sharp points hide that, so the quiet parts may also show it."""
    between_neighbours = _roughness(noise, axis, 1)[_ORDER // 2 : -_ORDER // 2]
    between_every_other = _roughness(noise, axis, 2)
    if _mean(between_neighbours) >= _LEAST_ROUGHNESS * _mean(between_every_other):
        return True
    is_quiet = _is_quiet(between_neighbours + between_every_other)
    return _mean(between_neighbours[is_quiet]) > _LEAST_ROUGHNESS * _mean(between_every_other[is_quiet])


def has_white_noise(sample: Array) -> bool:
    """Tell if each voxel has noise of its own. If neighbours share theirs, leaving voxels out doesn't measure it."""
    values = sample.astype(np.float64)
    axes = [axis for axis, length in enumerate(values.shape) if length > 2 * _ORDER]
    for axis in axes:
        noise = _differences(values, [other for other in axes if other != axis] * _ORDER)
        if not _is_white_along(noise, axis):
            return False
    return True
