"""Summarises each cell of an array with one kernel. See moments.cu and histograms.cu."""

from __future__ import annotations

import math

import numpy as np

from haloconv_workers.core.boxes import Boxes
from haloconv_workers.core.layout import DType, Layout, Operation
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.summaries import Digit
from haloconv_workers.cuda.boxes import SHARED_BYTES, THREADS, bind_in_parts, box_unit, lanes
from haloconv_workers.cuda.kernel import Kernel, Unit, c_type
from haloconv_workers.cuda.pointwise import Launcher

_VALUES_A_SLICE = 1 << 16
"""A thread block counts this many values of a cell. That is many beside its slots, which it clears and adds up."""
_SLOTS = 4096
"""The bins that a thread block counts in shared memory."""


def moments_unit(factors: Shape, source: DType, target: DType, fields: int) -> Unit:
    """The compiled form of the kernel that takes this many moments of these cells."""
    return box_unit("moments.cu", Boxes(factors, "sum"), source, SUM_TYPE=c_type(target), FIELDS=fields)


def histograms_unit(factors: Shape, source: DType, bins: int) -> Unit:
    """The compiled form of the kernel that counts any digit in these cells."""
    boxes = Boxes(factors, "sum")
    return box_unit("histograms.cu", boxes, source, BINS=bins, SLOTS=_SLOTS, VALUES_A_SLICE=_VALUES_A_SLICE)


def _first_field(target: Layout, axis: int, fields: int) -> tuple[Layout, np.int64]:
    """The layout of the summaries' first field, and the elements from one field to the next."""
    shape, strides = list(target.shape), list(target.strides)
    shape[axis] //= fields
    strides[axis] *= fields
    return Layout(tuple(shape), tuple(strides), target.dtype), np.int64(target.strides[axis] // target.dtype.itemsize)


def bind_moments(
    launcher: Launcher, factors: Shape, source: Layout, target: Layout, axis: int, fields: int
) -> Operation:
    """An operation that fills summaries with each cell's moments. It takes a view of the summaries' first field."""
    boxes = Boxes(factors, "sum")
    kernel = Kernel(moments_unit(factors, source.dtype, target.dtype, fields), "moments", THREADS, SHARED_BYTES)
    first, stride = _first_field(target, axis, fields)
    return bind_in_parts(launcher, kernel, boxes, source, first, lanes(boxes), stride)


def bind_histograms(
    launcher: Launcher, factors: Shape, source: Layout, target: Layout, axis: int, digit: Digit
) -> Operation:
    """An operation that counts each cell into its histogram. It takes a view of the histograms' first field."""
    kernel = Kernel(histograms_unit(factors, source.dtype, digit.bins), "histograms", THREADS, 2 * 4 * _SLOTS)
    first, stride = _first_field(target, axis, digit.fields)
    threads = THREADS * ceil_div(math.prod(factors), _VALUES_A_SLICE)
    return bind_in_parts(launcher, kernel, Boxes(factors, "sum"), source, first, threads, stride, np.int32(digit.shift))
