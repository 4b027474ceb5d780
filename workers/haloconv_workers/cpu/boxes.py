"""Takes a statistic of each box of an array with NumPy. Means and sums also work on CuPy's arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from types import ModuleType

import numpy as np

from haloconv_workers.core.boxes import Boxes, between, equal_boxes, percentile_position
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape

SLAB_VALUES = 1 << 19
"""This many values of the source are taken at once, so that the temporaries stay in the cache."""
_SHORT_RUN = 8
"""NumPy is slow on contiguous runs of at most this many values."""


def slabs(x: Array, out: Array, factors: Shape) -> Iterator[tuple[Array, Array]]:
    """Matching parts of a source and of its result. Each has at most `SLAB_VALUES` of the source, or is one box."""
    if x.size <= SLAB_VALUES or out.size == 1:
        yield x, out
        return
    axis = next(axis for axis, length in enumerate(out.shape) if length > 1)
    middle = out.shape[axis] // 2
    for part, part_out in zip(np.split(x, [middle * factors[axis]], axis), np.split(out, [middle], axis)):
        yield from slabs(part, part_out, factors)


def _along(xp: ModuleType, x: Array, operation: str, axis: int, factor: int, dtype: DType) -> Array:
    """Combine each run of `factor` values along an axis with a ufunc, such as `add`."""
    combine = getattr(xp, operation)
    length = x.shape[axis]
    if xp is np and factor > _SHORT_RUN >= math.prod(x.shape[axis + 1 :]):
        return combine.reduceat(x.astype(dtype, copy=False), np.arange(0, length, factor), axis)
    before = (slice(None),) * axis
    first, second = (x[(*before, slice(start, None, factor))] for start in (0, 1))
    results = xp.empty(first.shape, dtype)
    paired = (*before, slice(second.shape[axis]))
    alone = (*before, slice(second.shape[axis], None))
    combine(first[paired], second, out=results[paired], dtype=dtype)
    results[alone] = first[alone]
    for start in range(2, min(factor, length)):
        terms = x[(*before, slice(start, None, factor))]
        boxes = results[(*before, slice(terms.shape[axis]))]
        combine(boxes, terms, out=boxes, dtype=dtype)
    return results


def _combined(xp: ModuleType, x: Array, operation: str, factors: Shape, dtype: DType) -> Array:
    for axis, factor in enumerate(factors):
        if factor > 1:
            x = _along(xp, x, operation, axis, factor, dtype)
    return x.astype(dtype, copy=False)


def _pair_means(xp: ModuleType, x: Array, factors: Shape, dtype: DType) -> Array:
    if max(factors) == 1:
        return x.astype(dtype)
    for axis, factor in enumerate(factors):
        if factor > 1:
            pairs = x.shape[axis] // 2
            x = _along(xp, x, "add", axis, 2, dtype)
            x[(*(slice(None),) * axis, slice(pairs))] *= 0.5
    return x


def _box_sizes(xp: ModuleType, shape: Shape, factors: Shape) -> Array:
    """The number of voxels in each box, as an array that broadcasts to the result."""
    sizes = xp.ones((1,) * len(shape))
    for axis, (length, factor) in enumerate(zip(shape, factors)):
        along = xp.minimum(factor, length - xp.arange(0, length if length % factor else 1, factor))
        sizes = sizes * along.reshape([-1 if other == axis else 1 for other in range(len(shape))])
    return sizes


def _valid(x: Array, hole: float | None) -> Array | None:
    """A mask of the values that count, or None if all do."""
    valid = x == x if x.dtype.kind in "fc" else None
    if hole is not None:
        valid = x != hole if valid is None else valid & (x != hole)
    # On the CPU, looking for holes takes less time than leaving them out.
    return None if isinstance(valid, np.ndarray) and valid.all() else valid


def _means_or_sums(xp: ModuleType, x: Array, boxes: Boxes, dtype: DType) -> Array:
    factors = boxes.factors
    if (valid := _valid(x, boxes.hole)) is not None:
        x = xp.where(valid, x, x.dtype.type(0))
    if boxes.halves:
        means = _pair_means(xp, x, factors, dtype)
        if valid is not None:
            means /= _pair_means(xp, valid, factors, np.dtype(np.float32))
        return means
    sums = _combined(xp, x, "add", factors, boxes.sum_dtype(x.dtype, dtype))
    if valid is None:
        return sums if boxes.statistic == "sum" else sums / _box_sizes(xp, x.shape, factors)
    counts = _combined(xp, valid, "add", factors, np.dtype(np.int32))
    return xp.where(counts, sums, math.nan) if boxes.statistic == "sum" else sums / counts


def _medians_of_whole_boxes(x: Array, box: Shape, percent: float | None) -> Array:
    counts = [length // size for length, size in zip(x.shape, box)]
    split = x.reshape(list(itertools.chain(*zip(counts, box))))
    split = split.transpose([*range(0, split.ndim, 2), *range(1, split.ndim, 2)])
    # NumPy sorts integers of 16 bits and more with vector instructions.
    rows = split.astype(np.result_type(x.dtype, np.int16) if x.itemsize < 2 else x.dtype.newbyteorder("="), order="C")
    rows = rows.reshape(-1, math.prod(box))
    rows.sort()
    valid = np.full(len(rows), rows.shape[1])
    if rows.dtype.kind == "f" and np.isnan(rows[:, -1]).any():
        valid -= np.isnan(rows).sum(1)
    rank, share = percentile_position(valid, percent)
    low, high = (rows[np.arange(len(rows)), own].astype(np.float64) for own in (rank, rank + (share > 0)))
    return between(low, high, share, percent).reshape(counts)


def _medians(x: Array, factors: Shape, percent: float | None) -> Array:
    """The boxes that are cut short are taken apart from the whole ones."""
    medians = np.empty([math.ceil(length / factor) for length, factor in zip(x.shape, factors)])
    for source, target, box in equal_boxes(x.shape, factors):
        medians[target] = _medians_of_whole_boxes(x[source], box, percent)
    return medians


def box_statistics(xp: ModuleType, x: Array, boxes: Boxes, dtype: DType) -> Array:
    """The statistic of each box of `x`, in this dtype."""
    with np.errstate(invalid="ignore", over="ignore"):
        if boxes.statistic in ("min", "max"):
            results = _combined(xp, x, f"f{boxes.statistic}", boxes.factors, dtype)
        elif boxes.statistic == "median":
            results = _medians(x, boxes.factors, boxes.percent)
        else:
            results = _means_or_sums(xp, x, boxes, dtype)
        return results.astype(dtype, copy=False)


def scratch_bytes(values: int, boxes: Boxes, source: DType, result: DType) -> int:
    """A bound on the memory that `box_statistics` takes for a source of this many values."""
    first = next((factor for factor in boxes.factors if factor > 1), 1)
    if boxes.statistic == "median":
        # A sorted copy and its mask, and then several arrays in float64 with one value for each box.
        return values * (max(2, source.itemsize) + 1) + 96 * (values // boxes.size + 1)
    width = boxes.sum_dtype(source, result).itemsize
    masks = values * (2 + source.itemsize) if source.kind in "fc" or boxes.hole is not None else 0
    # A long run is first converted whole. Otherwise the sums along the first axis are the largest temporary.
    converted = values * width if first > _SHORT_RUN else 0
    return masks + converted + 3 * width * (values // first + 1)
