"""Finds peaks with NumPy. Few voxels pass the threshold and their nearest neighbours, and only those get a window."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from haloconv_workers.core.layout import Array
from haloconv_workers.core.peaks import PeakProblem
from haloconv_workers.core.region import Region, Shape, slab_shape

_SLAB_VOXELS = 1 << 18
"""This many voxels are tested at once, so that the masks stay in the cache."""
_GATHERED_VALUES = 1 << 18
"""This many values of windows are compared at once, or one whole window if it is larger."""
_BYTES_A_GATHERED_VALUE = 32
_FEW_CANDIDATES = 1 / 256
"""If a smaller share of a slab passes the threshold, comparing all its voxels with their neighbours doesn't pay."""


def _drop_slopes(x: Array, slab: Region, is_candidate: Array, problem: PeakProblem) -> None:
    """Drop the candidates that a neighbour along an axis beats, if every window holds that neighbour."""
    for axis, side in enumerate(map(min, zip(*problem.sides))):
        for step in (-1, 1)[: side - 1]:
            move = [step * (other == axis) for other in range(x.ndim)]
            # A column that repeats the first one is no true neighbour.
            limits = [period or length for period, length in zip(problem.periods, x.shape)]
            neighbours = slab.moved(move).intersection(Region.whole(limits))
            own = neighbours.moved([-along for along in move])
            beats = np.greater_equal if step < 0 else np.greater
            is_candidate[own.slices(slab)] &= ~beats(x[neighbours.slices()], x[own.slices()])


def _are_unbeaten(x: Array, positions: Array, sides: Array, radius: int, problem: PeakProblem) -> Array:
    """For each candidate, True if no voxel of its window beats it within this radius. Both have a row for each axis."""
    indices = []
    for axis, (position, side) in enumerate(zip(positions[..., None], sides[..., None])):
        reach = min(radius, int(side.max()) // 2)
        # A step that is cut short leads to another voxel of the window, which does no harm.
        along = position + np.clip(np.arange(-reach, reach + 1), -(side // 2), (side - 1) // 2)
        along = along % problem.periods[axis] if problem.periods[axis] else np.clip(along, 0, x.shape[axis] - 1)
        indices.append(along.reshape(len(along), *(-1 if other == axis else 1 for other in range(x.ndim))))
    values = x[tuple(indices)].reshape(positions.shape[1], -1)
    numbers = sum(along * math.prod(x.shape[axis + 1 :]) for axis, along in enumerate(indices))
    own = x[tuple(positions)][:, None]
    is_earlier = np.reshape(numbers, values.shape) < np.ravel_multi_index(tuple(positions), x.shape)[:, None]
    return ~((values > own) | ((values == own) & is_earlier)).any(1)


def _unbeaten(x: Array, positions: Array, problem: PeakProblem) -> Array:
    """The candidates that are peaks. The radius doubles, so that few candidates are left for a large window."""
    table = np.array(problem.sides).T
    widest = table.max(1)
    radius = 1
    while positions.size:
        row_axis = problem.row_axis
        rows = np.zeros_like(positions[0]) if row_axis is None else positions[row_axis] - problem.offset[row_axis]
        count = max(1, _GATHERED_VALUES // math.prod(2 * np.minimum(radius, widest // 2) + 1))
        batches = (slice(start, start + count) for start in range(0, len(rows), count))
        kept = [_are_unbeaten(x, positions[:, own], table[:, rows[own]], radius, problem) for own in batches]
        positions = positions[:, np.concatenate(kept)]
        if radius >= widest.max() // 2:
            break
        radius *= 2
    return positions


def find_peaks(x: Array, out: Array, problem: PeakProblem) -> None:
    """Fill `out` with the value of each peak, and with NaN elsewhere."""
    out[...] = math.nan
    for part in Region.whole(out.shape).split(slab_shape(out.shape, _SLAB_VOXELS)):
        slab = part.moved(problem.offset)
        is_candidate = x[slab.slices()] >= problem.least
        if np.count_nonzero(is_candidate) > _FEW_CANDIDATES * slab.size:
            _drop_slopes(x, slab, is_candidate, problem)
        within = np.unravel_index(np.flatnonzero(is_candidate), slab.shape)
        peaks = _unbeaten(x, np.array(within) + np.array(slab.start)[:, None], problem)
        out[tuple(peaks - np.array(problem.offset)[:, None])] = x[tuple(peaks)]


def scratch_bytes(windows: Sequence[Shape]) -> int:
    """A bound on the memory of `find_peaks` with windows of these sides. At worst every voxel is a candidate."""
    gathered = max(_GATHERED_VALUES, max(math.prod(side + 1 for side in sides) for sides in windows))
    return _BYTES_A_GATHERED_VALUE * gathered + 8 * (3 * len(windows[0]) + 2) * _SLAB_VOXELS
