"""Direct and separable correlation on the CPU, one cache-sized tile at a time.

A tile is gathered with its halo and boundary into a contiguous buffer. Each pass then shrinks it by its weights'
length: dense weights are one pass, separable weights one pass for each axis. Zero weights are left out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.device import Cpu
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.problem import Method, Problem, Scheme
from haloconv_workers.core.region import Region, Shape, ceil_div, round_up
from haloconv_workers.core.stencil import Weights, narrow
from haloconv_workers.cpu.helpers import share_out
from haloconv_workers.engines.cpu import march
from haloconv_workers.engines.cpu.sizes import STRIP_BYTES
from haloconv_workers.engines.passes import joined, split

_TILE_BYTES = 4 << 20
_STRIP = 64
_SECONDS_PER_TAP_BYTE = 0.009e-9
_SECONDS_PER_COPIED_BYTE = 0.15e-9


class _Pass(NamedTuple):
    """The arguments of `sum_taps` for one tile shape."""

    starts: NDArray[np.int64]
    length: int
    offsets: NDArray[np.int64]
    weights: NDArray[np.floating]


def _padded(tile: Sequence[int], taps: Sequence[int]) -> Shape:
    return tuple(n + k - 1 for n, k in zip(tile, taps))


def _tile(problem: Problem) -> Shape:
    """Halve the axis that adds the least halo, until a tile fits the cache or is mostly halo. Rows stay long."""
    tile = list(problem.target.shape)
    taps = problem.taps
    while math.prod(_padded(tile, taps)) * problem.dtype.itemsize > _TILE_BYTES:
        overheads = [k - 1 + _STRIP / math.prod(tile[axis + 1 :]) for axis, k in enumerate(taps)]
        axis = max(range(len(tile)), key=lambda axis: (tile[axis] - 1) / overheads[axis])
        if tile[axis] <= max(1, 2 * (taps[axis] - 1)):
            break
        tile[axis] = ceil_div(tile[axis], 2)
    return tuple(tile)


def _row_axis(taps: Shape) -> int:
    """The last axis that a pass shortens. It and the axes after it form one contiguous row."""
    return max((axis for axis, k in enumerate(taps) if k > 1), default=0)


def _passes(filters: Sequence[Weights], shape: Shape, dtype: DType) -> list[_Pass]:
    passes = []
    for weights in filters:
        strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        shape = tuple(n - k + 1 for n, k in zip(shape, weights.shape))
        row = _row_axis(weights.shape)
        lines = [np.arange(n) * stride for n, stride in zip(shape[:row], strides)]
        starts = functools.reduce(np.add.outer, lines, np.zeros(1, np.int64)).ravel()
        offsets = np.argwhere(weights) @ strides
        passes.append(_Pass(starts, math.prod(shape[row:]), offsets, narrow(weights[weights != 0], dtype)))
    return passes


def _bind(problem: Problem, tile: Shape, filters: Sequence[Weights]) -> Operation:
    from haloconv_workers.engines.cpu.taps import sum_taps

    passes = functools.cache(lambda shape: _passes(filters, shape, problem.dtype))
    capacity = math.prod(_padded(tile, problem.taps)) + STRIP_BYTES

    def run(source: Array, target: Array) -> None:
        def filter_tiles(parts: Iterator[Region]) -> None:
            front, back = np.zeros((2, capacity), problem.dtype)
            for part in parts:
                held = problem.footprint(part)
                extend(source, held, problem.boundary, front[: held.size].reshape(held.shape))
                for arguments in passes(held.shape):
                    sum_taps(front, *arguments, back)
                    front, back = back, front
                target[part.slices()] = front[: part.size].reshape(part.shape)

        share_out(filter_tiles, list(Region.whole(target.shape).split(tile)), 2 * capacity * problem.dtype.itemsize)

    return run


def _scheme(
    method: Method, problem: Problem, filters: Sequence[tuple[Shape, int]], weights: Callable[[], Sequence[Weights]]
) -> Scheme:
    """`filters` gives each pass's shape and count of non-zero weights; `weights()` gives the weights themselves."""
    tile = _tile(problem)
    itemsize = problem.dtype.itemsize
    shape = _padded(tile, problem.taps)
    scratch = 2 * math.prod(shape) * itemsize
    seconds = (math.prod(shape) + math.prod(tile)) * itemsize * _SECONDS_PER_COPIED_BYTE
    for taps, nonzero in filters:
        shape = tuple(n - k + 1 for n, k in zip(shape, taps))
        row = _row_axis(taps)
        computed = math.prod(shape[:row]) * round_up(math.prod(shape[row:]), _STRIP)
        seconds += computed * (nonzero + 2) * itemsize * _SECONDS_PER_TAP_BYTE
    seconds *= problem.target.size / math.prod(tile)

    def bind(_: object) -> Operation:
        return _bind(problem, tile, [w.reshape(taps) for w, (taps, _) in zip(weights(), filters)])

    return Scheme(method, f"tiles of {'x'.join(map(str, tile))}", seconds, scratch, bind)


def schemes(_: Cpu, problem: Problem) -> Iterator[Scheme]:
    yield _scheme("direct", problem, [(problem.taps, problem.stencil.nonzero)], lambda: [problem.stencil.dense])


def separable_schemes(cpu: Cpu, problem: Problem) -> Iterator[Scheme]:
    factors = problem.stencil.factors(problem.dtype)
    if factors is not None:
        ndim = len(problem.taps)
        filters = [
            (tuple(factor.size if a == axis else 1 for a in range(ndim)), int(np.count_nonzero(factor)))
            for axis, factor in zip(problem.stencil.axes, factors)
        ]
        yield _scheme("separable", problem, filters, lambda: factors)
        yield from march.schemes(cpu, problem)
        if len(factors) > 1:
            # Long weights would make a tile mostly halo. Whole passes pad one axis at a time.
            passes = list(split(problem, factors, [[i] for i in range(len(factors))]))
            yield joined(passes, [next(schemes(cpu, part)) for part in passes])
