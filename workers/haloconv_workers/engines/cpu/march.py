"""Separable weights on the CPU in one pass over memory, for arrays whose last axis is contiguous.

A tile of rows and columns goes through all the planes, and what is under way stays in a core's own cache. A "sheet"
is the last three axes, at one index of any others.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Cpu
from haloconv_workers.core.layout import Array, Numbers, Operation
from haloconv_workers.core.problem import Problem, Scheme
from haloconv_workers.core.region import Region, Shape, ceil_div, even_share, round_up
from haloconv_workers.core.stencil import narrow
from haloconv_workers.cpu.helpers import share_out
from haloconv_workers.engines.cpu.flat_arrays import flat_memory, has_plain_rows, positions_of
from haloconv_workers.engines.cpu.sizes import GROUP_TAPS, LINE_BYTES, STRIP_BYTES, aligned_zeros

_CACHE_BYTES = 640 << 10
_WIDTHS = (128, 288, 512, 1024)
_LEAST_VALUES = 1 << 18
"""In a sheet. Each dtype of source is compiled on its first use, which a small array doesn't repay."""
_MOST_IN_A_BATCH = 4
_SECONDS_PER_TAP_BYTE = 0.007e-9
_SECONDS_PER_COPIED_BYTE = 0.08e-9


class _Tile(NamedTuple):
    height: int
    width: int
    pitch: int
    """Of its rows with their halo. Each begins a cache line."""
    seconds: float
    """For one sheet."""


def _last_three(values: Shape, fill: int) -> Shape:
    return (fill, fill, *values)[-3:]


def _batch(problem: Problem) -> int:
    """Planes that are filtered along z together."""
    return min(_MOST_IN_A_BATCH, _last_three(problem.taps, 1)[0])


def _tiles(problem: Problem) -> Iterator[_Tile]:
    planes, rows, columns = _last_three(problem.target.shape, 1)
    kz, ky, kx = _last_three(problem.taps, 1)
    itemsize = problem.dtype.itemsize
    for most in _WIDTHS:
        width = even_share(columns, most)
        pitch = round_up(width + kx - 1, LINE_BYTES // itemsize)
        height = even_share(rows, max(8, _CACHE_BYTES // ((kz + 2) * pitch * itemsize)))
        gathered = (planes + kz - 1) * (height + ky - 1)
        products = (planes + kz - 1) * height * (kx + ky + 4) + planes * height * (kz + 2)
        # Short rows are slow to fetch.
        copied = (gathered + planes * height) * (1 + 16 / width)
        each = pitch * itemsize * (products * _SECONDS_PER_TAP_BYTE + copied * _SECONDS_PER_COPIED_BYTE)
        yield _Tile(height, width, pitch, each * ceil_div(rows, height) * ceil_div(columns, width))


def _work_shapes(problem: Problem, tile: _Tile) -> tuple[Shape, ...]:
    """Each has slack for a last, whole strip. The ring's planes take an odd number of lines, to spread over a cache."""
    kz, ky, _ = _last_three(problem.taps, 1)
    line = LINE_BYTES // problem.dtype.itemsize
    slack = STRIP_BYTES // problem.dtype.itemsize
    slot = ((tile.height * tile.pitch + slack) // line | 1) * line
    return ((tile.height + ky - 1) * tile.pitch + slack,), (tile.pitch + slack,), (kz + _batch(problem) - 1, slot)


def _bind(problem: Problem, tile: _Tile) -> Operation:
    from haloconv_workers.engines.cpu.march_loop import march

    dtype = problem.dtype
    ndim = len(problem.taps)
    by_axis = dict(zip(problem.stencil.axes, problem.stencil.factors(dtype) or ()))
    weights = [by_axis.get(axis, np.ones(1)) for axis in range(ndim - 3, ndim)]
    factors = tuple((np.flatnonzero(factor), narrow(factor[factor != 0], dtype)) for factor in weights)
    with np.errstate(over="ignore"):
        cval = dtype.type(problem.boundary.cval)
    footprint = problem.footprint(Region.whole(problem.target.shape))

    def offsets(axis: int) -> Numbers:
        """Where each position under the weights lies in a flat sheet."""
        return np.zeros(1, np.int64) if axis < 0 else positions_of(footprint, problem.source, problem.boundary, axis)

    planes, rows, columns = map(offsets, range(ndim - 3, ndim))
    _, ky, kx = _last_three(problem.taps, 1)
    plane_stride, row_stride, _ = (stride // dtype.itemsize for stride in _last_three(problem.target.strides, 0))
    calls = []
    for part in Region.whole(problem.target.shape[-2:]).split((tile.height, tile.width)):
        (top, bottom), (left, right) = part.spans
        tables = planes, rows[top : bottom + ky - 1], columns[left : right + kx - 1]
        faces = np.array([0, problem.source.shape[-1]]) - footprint.start[-1] - left
        inside = tuple(faces.clip(0, len(tables[2])).tolist())
        box = tile.pitch, *part.shape, plane_stride, row_stride, _batch(problem)
        calls.append((tables, inside, top * row_stride + left, box))
    work_shapes = _work_shapes(problem, tile)

    def run(source: Array, target: Array) -> None:
        def filter_tiles(tiles: Iterator[tuple[tuple[Array, Array], int]]) -> None:
            work = tuple(aligned_zeros(shape, dtype) for shape in work_shapes)
            for (values, out), number in tiles:
                tables, inside, start, box = calls[number]
                march(values, tables, inside, cval, factors, work, out[start:], box)

        sheets = [(flat_memory(source[at]), flat_memory(target[at], True)) for at in np.ndindex(target.shape[:-3])]
        share_out(filter_tiles, list(itertools.product(sheets, range(len(calls)))))

    return run


def schemes(_: Cpu, problem: Problem) -> Iterator[Scheme]:
    shape = problem.target.shape
    axes = problem.stencil.axes
    if len(axes) < 2 or min(axes) < len(shape) - 3 or math.prod(shape[-3:]) < _LEAST_VALUES:
        return
    is_plain = has_plain_rows(problem.source) and has_plain_rows(problem.target)
    if is_plain and max(problem.taps) <= GROUP_TAPS and problem.stencil.factors(problem.dtype):
        tile = min(_tiles(problem), key=lambda tile: tile.seconds)
        scratch = sum(map(math.prod, _work_shapes(problem, tile))) * problem.dtype.itemsize
        detail = f"one pass, tiles of {tile.height}x{tile.width}"
        yield Scheme("separable", detail, tile.seconds * math.prod(shape[:-3]), scratch, lambda _: _bind(problem, tile))
