"""Makes the program for one overview of a map from the level before it, and has that program's float64 reference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv.steps.reference import Exact, Sampler, exact_results
from haloconv_workers.core.grid import AxisMap
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.program import INPUT, Node, Program, Value
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.halving import HalveByArea
from haloconv_workers.steps.resampling import Resample, ResampledAxis

_MOST_COVERED = 3
"""A voxel of an overview covers parts of at most so many voxels along an axis."""


def _program(step: Step, dtype: DType) -> Program:
    nodes = (Node(step, (Value(INPUT),)),)
    return Program(nodes, (Value(0),), (), arithmetic_dtype(dtype, None), dtype, step.result_nodata)


def area_program(axes: Sequence[int], dtype: DType, hole: int | None) -> Program:
    """A program that halves these axes by means, and keeps the extent, the dtype and the holes."""
    return _program(HalveByArea(tuple(axes), dtype, hole), dtype)


def nearest_program(axes: Sequence[int], dtype: DType, volume: Shape) -> Program:
    """A program that halves these axes by taking the nearest value, and keeps the extent and the dtype."""

    def halved(axis: int) -> ResampledAxis:
        length = volume[axis]
        count = ceil_div(length, 2)
        return ResampledAxis(axis, AxisMap(length / count), count, length, length, (0, count))

    return _program(Resample(tuple(map(halved, axes)), order=0), dtype)


def _by_overlap(values: Array, axis: int, first: int, span: tuple[int, int], length: int) -> Array:
    """For a span of results: the sums of the values, which begin at index `first`, by their overlap with each."""
    count = ceil_div(length, 2)
    # Positions are counted in parts of 1 / count of a voxel, which makes them whole numbers.
    starts = np.arange(*span)[:, None] * length
    voxels = starts // count + np.arange(_MOST_COVERED)
    overlaps = np.minimum(starts + length, (voxels + 1) * count) - np.maximum(starts, voxels * count)
    covered = np.take(np.moveaxis(values, axis, -1), voxels - first, -1, mode="clip")
    return np.moveaxis((np.where(overlaps > 0, covered, 0) * (overlaps / length)).sum(-1), -1, axis)


@exact_results.register
def _halve(step: HalveByArea, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    spans = list(region.spans)
    for axis in step.axes:
        start, stop = spans[axis]
        spans[axis] = max(0, 2 * start - 1), min(volume[axis], 2 * stop)
    values, sizes = sources[0](Region.of(spans))
    valid = ~np.isnan(values) & (values != step.hole)
    terms = [np.where(valid, values, 0), np.where(valid, sizes, 0), valid]
    with np.errstate(invalid="ignore"):
        for axis in step.axes:
            terms = [_by_overlap(own, axis, spans[axis][0], region.spans[axis], volume[axis]) for own in terms]
        sums, sizes, areas = terms
        return [Exact(sums / areas, sizes / np.where(areas, areas, 1))]
