"""The float64 reference for `resample` and `deskew`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv.steps.reference import Exact, Sampler, exact_results, padded
from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.interpolation import SNAP
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.deskewing import Deskew
from haloconv_workers.steps.resampling import Resample, ResampledAxis


def _neighbours(indices: Array) -> tuple[Array, Array, Array]:
    """The whole indices below and above fractional ones, and the weight of those above."""
    indices = np.where(np.abs(indices - np.rint(indices)) < SNAP, np.rint(indices), indices)
    return np.floor(indices).astype(int), np.ceil(indices).astype(int), indices % 1


def _blended(below: Exact, above: Exact, share: Array, is_above_nearer: Array) -> Exact:
    """The weighted mean of the valid ones of two neighbours, and a hole where the nearer one is a hole."""
    nearer = Exact(*(np.where(is_above_nearer, high, low) for low, high in zip(below, above)))
    has_both = ~np.isnan(below.values) & ~np.isnan(above.values) & (share > 0)
    with np.errstate(invalid="ignore"):
        values = np.where(has_both, (1 - share) * below.values + share * above.values, nearer.values)
    return Exact(values, np.where(has_both, np.maximum(below.size, above.size), nearer.size))


def _source_indices(own: ResampledAxis, indices: Array) -> tuple[Array, Array]:
    """The fractional index on the source of each of the result's indices, and the voxel that it lies in."""
    positions = own.map.offset + own.map.scale * (indices + 0.5)
    faces = np.minimum(np.arange(own.source_length + 1), own.source_end)
    centres = (faces[:-1] + faces[1:]) / 2
    turns = np.zeros(len(indices), int)
    numbers = np.arange(own.source_length)
    if own.wraps:
        turns = np.floor((positions + SNAP) / own.source_end).astype(int)
        positions = positions - turns * own.source_end
        centres = np.concatenate([centres[-1:] - own.source_end, centres, centres[:1] + own.source_end])
        numbers = np.arange(-1, own.source_length + 1)
    within = np.searchsorted(faces[1:-1], positions + SNAP, "right")
    return np.interp(positions, centres, numbers) + turns * own.source_length, within + turns * own.source_length


@exact_results.register
def _resample(step: Resample, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    spans = region.spans
    found = {own.axis: _source_indices(own, np.arange(*spans[own.axis])) for own in step.axes}
    for axis, (indices, _) in found.items():
        below, above, _ = _neighbours(indices)
        spans[axis] = int(below.min()), int(above.max()) + 1
    x = padded(sources[0], Region.of(spans), volume, Boundary.everywhere("wrap", len(volume)))
    for own in step.axes:
        axis = own.axis
        indices, nearest = found[axis]
        below, above, share = _neighbours(indices if step.order else nearest)
        ends = (Exact(*(np.take(part, end - spans[axis][0], axis) for part in x)) for end in (below, above))
        along = [-1 if other == axis else 1 for other in range(len(volume))]
        x = _blended(next(ends), next(ends), share.reshape(along), (nearest == above).reshape(along))
    for own in step.axes:
        indices = np.arange(*region.spans[own.axis])
        is_outside = (indices < own.covered[0]) | (indices >= own.covered[1])
        x.values[(*(slice(None),) * own.axis, is_outside)] = step.outside
    return [x]


@exact_results.register
def _deskew(step: Deskew, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    slant = step.slant
    depth, width = slant.size
    indices = np.ix_(*(np.arange(*region.spans[axis]) for axis in slant.axes))
    plane, column = (first + down * indices[0] + across * indices[1] for first, down, across in slant[1:3])
    is_covered = (np.floor(plane + 0.5 + SNAP) // depth == 0) & (np.floor(column + 0.5 + SNAP) // width == 0)
    if not is_covered.any():
        return [Exact(np.full(region.shape, np.nan), np.zeros(region.shape))]
    plane, column = plane[is_covered], column[is_covered]
    *planes, plane_share = _neighbours(np.clip(plane, 0, depth - 1))
    in_sample = column + plane * slant.shear
    columns = [_neighbours(np.clip(in_sample - own * slant.shear, 0, width - 1)) for own in planes]
    spans = region.spans
    for axis, used in zip(slant.axes, (planes, [ends[:2] for ends in columns])):
        spans[axis] = int(np.min(used)), int(np.max(used)) + 1
    first_plane, first_column = (spans[axis][0] for axis in slant.axes)
    stack = [np.moveaxis(part, slant.axes, (-2, -1)) for part in sources[0](Region.of(spans))]

    def on_plane(own: Array, left: Array, right: Array, share: Array) -> Exact:
        ends = [Exact(*(part[..., own - first_plane, end - first_column] for part in stack)) for end in (left, right)]
        return _blended(ends[0], ends[1], share, share + SNAP >= 0.5)

    below, above = (on_plane(own, *ends) for own, ends in zip(planes, columns))
    results = []
    for covered, outside in zip(_blended(below, above, plane_share, plane_share + SNAP >= 0.5), (np.nan, 0)):
        results.append(whole := np.full(region.shape, outside, covered.dtype))
        np.moveaxis(whole, slant.axes, (-2, -1))[..., is_covered] = covered
    return [Exact(*results)]
