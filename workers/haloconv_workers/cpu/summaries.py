"""Summarises cells with NumPy, and merges summaries with NumPy or CuPy. See core/summaries.py.

Values are added in pairs, in an order that depends on the cell's shape alone. So blocks don't change the rounding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType

import numpy as np

from haloconv_workers.core.boxes import equal_boxes
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, slab_shape
from haloconv_workers.core.summaries import SUM_FIELDS, Digit
from haloconv_workers.cpu.boxes import SLAB_VALUES

COUNTED_AT_ONCE = 1 << 18
"""This many values are taken into a histogram at once, so that the temporaries stay in the cache."""


def _split(x: Array, box: Shape) -> Array:
    """A view with two axes for each of the box's: one that counts the boxes, and one within a box."""
    first = x.ndim - len(box)
    pairs = ((length // side, side) for length, side in zip(x.shape[first:], box))
    return x.reshape(*x.shape[:first], *itertools.chain(*pairs))


def _folded(combine: Callable[..., Array], x: Array, ndim: int, dtype: DType) -> Array:
    """Combine the values in each box of a split array, whose boxes have `ndim` axes. Those are left with length 1."""
    for axis in range(x.ndim - 2 * ndim + 1, x.ndim, 2):
        before = (slice(None),) * axis
        while half := x.shape[axis] // 2:
            odd = x[(*before, slice(2 * half, None))]
            x = combine(x[(*before, slice(half))], x[(*before, slice(half, 2 * half))], dtype=dtype)
            if odd.size:
                first = x[(*before, slice(1))]
                combine(first, odd, out=first, dtype=dtype)
    return x.astype(dtype, copy=False)


def _parts(x: Array, out: Array, factors: Shape) -> Iterator[tuple[Array, Array]]:
    """Split views of the boxes that have one shape, and of their summaries. Both may have fields on a first axis."""
    for source, target, box in equal_boxes(x.shape[-len(factors) :], factors):
        yield _split(x[(..., *source)], box), _split(out[(..., *target)], (1,) * len(box))


def _moments_of_boxes(x: Array, out: Array) -> None:
    ndim = x.ndim // 2
    valid = x == x if x.dtype.kind == "f" else None
    if valid is None or valid.all():
        valid = None
        out[0] = np.prod(x.shape[1::2])
    else:
        x = np.where(valid, x, x.dtype.type(0))
        out[0] = _folded(np.add, valid, ndim, np.dtype(np.int32))
    out[1] = _folded(np.add, x, ndim, out.dtype)
    if len(out) == SUM_FIELDS:
        return
    out[1] /= np.maximum(out[0], 1)
    differences = x - out[1]
    if valid is not None:
        np.copyto(differences, 0, where=~valid)
    out[2] = _folded(np.add, differences, ndim, out.dtype)
    out[3] = _folded(np.add, np.square(differences, out=differences), ndim, out.dtype)


def take_moments(x: Array, out: Array, factors: Shape) -> None:
    """Fill `out`, which has the fields on its first axis, with the moments of each cell of `x`."""
    cells = Region.whole(out.shape[1:])
    with np.errstate(invalid="ignore", over="ignore"):
        for slab in cells.split(slab_shape(cells.shape, SLAB_VALUES // math.prod(factors))):
            read = tuple(slice(a * factor, b * factor) for (a, b), factor in zip(slab.spans, factors))
            for boxes, summaries in _parts(x[read], out[(..., *slab.slices())], factors):
                _moments_of_boxes(boxes, summaries)


def _merged_spreads(xp: ModuleType, parts: Array, ndim: int) -> Sequence[Array]:
    """Each part's differences are moved to a common pivot. The pivots are close, so the moves are nearly exact."""

    def total(terms: Array) -> Array:
        return _folded(xp.add, terms, ndim, parts.dtype)

    counts, pivots, sums, squares = parts
    count = total(counts)
    pivot = total(counts * pivots) / xp.maximum(count, 1)
    moves = pivots - pivot
    moved_sums = sums + counts * moves
    return count, pivot, total(moved_sums), total(squares + moves * (sums + moved_sums))


def merge_moments(xp: ModuleType, summaries: Array, out: Array, factors: Shape) -> None:
    """Merge each box of summaries into one. Both arrays have the fields on their first axis."""
    with np.errstate(invalid="ignore", over="ignore"):
        for parts, merged in _parts(summaries, out, factors):
            if len(out) == SUM_FIELDS:
                merged[...] = _folded(xp.add, parts, len(factors), out.dtype)
            else:
                for field, values in enumerate(_merged_spreads(xp, parts, len(factors))):
                    merged[field] = values


def _count(values: Array, digit: Digit, histogram: Array) -> None:
    """Add some values to a histogram that has its start already."""
    values = np.ascontiguousarray(values, digit.dtype).ravel()
    if digit.dtype.kind == "f" and np.isnan(values.max()):
        values = values[values == values]
    keys = digit.keys(values)
    span = digit.bins << digit.shift
    if span <= np.iinfo(keys.dtype).max:
        start = int(histogram[-1])
        # The differences wrap round, so the keys below the start come after those above the bins.
        differences = keys - start
        inside = differences[differences < span]
        below = np.count_nonzero(keys < start)
        histogram[0] += int(below)
        if above := int(keys.size - inside.size - below):
            histogram[digit.counts - 1] += above
            differences -= span
            histogram[-2] = max(histogram[-2], ~np.uint64(start + span + int(differences.min())))
        keys = inside
    counts = np.bincount((keys >> digit.shift).astype(np.intp))
    histogram[1 : 1 + len(counts)] += counts.view(np.uint64)


def count_digits(x: Array, out: Array, factors: Shape, digit: Digit) -> None:
    """Count each cell of `x` into its histogram in `out`, which has the fields on its first axis."""
    for position, cell in zip(np.ndindex(out.shape[1:]), Region.whole(x.shape).split(factors)):
        values = x[cell.slices()]
        for part in Region.whole(cell.shape).split(slab_shape(cell.shape, COUNTED_AT_ONCE)):
            _count(values[part.slices()], digit, out[(slice(None), *position)])


def merge_histograms(xp: ModuleType, histograms: Array, out: Array, factors: Shape, digit: Digit) -> None:
    """Merge each box of histograms into one. Both arrays have the fields on their first axis."""
    for parts, merged in _parts(histograms, out, factors):
        for combine, fields in ((xp.add, slice(digit.counts)), (xp.maximum, slice(digit.counts, None))):
            merged[fields] = _folded(combine, parts[fields], len(factors), out.dtype)
