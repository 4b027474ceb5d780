"""Minima and maxima from running extremes, whose cost hardly grows with the window.

The extreme of a stretch is that of any shorter stretches that cover it, even if they overlap. So a box takes one pass
for each factor of `_FAN_IN` in each of its sides. A short side across the rows takes only one, in which several windows
share their rows. Any other footprint is a set of stretches along the rows, and each of those is covered by two
stretches whose length is a power of 2.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from haloconv_workers.core.rank_problem import MINIMUM, RankProblem, rank_among, stretches_of
from haloconv_workers.core.region import Shape
from haloconv_workers.engines.cpu.rank.passes import ROW_COST, TILE_BYTES, NetworkPass
from haloconv_workers.engines.cpu.rank.tiles import Tiling, starts_covering
from haloconv_workers.engines.selection_networks import Network, Pick, selection_network

_FAN_IN = 4
"""The most stretches that a pass joins into a longer one."""
_LONGEST_SHARED_SIDE = 64
_MOST_SHARING_WINDOWS = 8
_STRETCHES_A_PASS = 16
"""The most stretches of a footprint that one pass reads."""
_TOTAL = 2
"""The array of the work memory that holds the extreme so far. Arrays 0 and 1 hold running extremes in turn."""


def _extreme_pass(tiling: Tiling, rows: Sequence[int], shape: Shape, into: int) -> NetworkPass:
    """A pass that takes the extreme of some rows. Many rows are made up to one number, to spare compiling."""
    rows = list(rows)
    if len(rows) > _FAN_IN:
        rows += rows[-1:] * (_STRETCHES_A_PASS - len(rows))
    pick: Pick = "min" if tiling.problem.percent == MINIMUM else "max"
    return NetworkPass(Network.extreme(pick, len(rows)), rows, shape, into)


@functools.lru_cache(maxsize=64)
def _sharing_network(taps: int, rank: int, windows: int) -> Network:
    """The network for some windows that follow one another across the rows."""
    return selection_network([(row, 0) for row in range(taps)], rank, (windows, 1))[0]


def _sharing_pass(tiling: Tiling, axis: int, shape: Shape, source: int, into: int) -> NetworkPass:
    """A pass that covers a whole side of a box across the rows. `source` and `into` are arrays of the work memory."""
    taps = tiling.problem.taps[axis]
    windows = min(_MOST_SHARING_WINDOWS, taps + 1, shape[axis])
    network = _sharing_network(taps, rank_among(taps, tiling.problem.percent), windows)
    rows = source * tiling.pitch + np.arange(network.rows) * tiling.strides[axis]
    return NetworkPass(
        network, rows.tolist(), shape, into, tuple(windows if own == axis else 1 for own in range(len(shape)))
    )


def _box_passes(tiling: Tiling) -> Iterator[NetworkPass]:
    shape = list(tiling.covered)
    current = 0
    for axis, (taps, stride) in enumerate(zip(tiling.problem.taps, tiling.strides.tolist())):
        if axis < len(shape) - 1 and 1 < taps <= _LONGEST_SHARED_SIDE and not tiling.problem.is_one_of_many:
            shape[axis] -= taps - 1
            yield _sharing_pass(tiling, axis, tuple(shape), current, 1 - current)
            current = 1 - current
            continue
        covered = 1
        while covered < taps:
            longer = min(covered * _FAN_IN, taps)
            rows = [current * tiling.pitch + start * stride for start in starts_covering(longer, covered)]
            shape[axis] -= longer - covered
            current = 1 - current
            covered = longer
            yield _extreme_pass(tiling, rows, tuple(shape), current)


def _footprint_passes(tiling: Tiling) -> Iterator[NetworkPass]:
    corners, lengths = stretches_of(tiling.footprint(), len(tiling.shape) - 1)
    starts = corners @ tiling.strides
    total: list[int] = []
    current = 0
    for level in range(int(lengths.max()).bit_length()):
        covered = 1 << level
        if level:
            halves = [current * tiling.pitch, current * tiling.pitch + covered // 2]
            current = 1 - current
            yield _extreme_pass(tiling, halves, (*tiling.covered[:-1], tiling.covered[-1] - covered + 1), current)
        is_due = lengths >> level == 1
        rows = (current * tiling.pitch + np.union1d(starts[is_due], (starts + lengths)[is_due] - covered)).tolist()
        for first in range(0, len(rows), _STRETCHES_A_PASS - 1):
            yield _extreme_pass(tiling, total + rows[first : first + _STRETCHES_A_PASS - 1], tiling.shape, _TOTAL)
            total = [_TOTAL * tiling.pitch]


def running_passes(problem: RankProblem) -> tuple[Tiling, list[NetworkPass]]:
    """The tiles and passes for a minimum or a maximum."""
    tiling = Tiling.within(problem, TILE_BYTES // problem.dtype.itemsize, ROW_COST)
    *earlier, last = _box_passes(tiling) if problem.is_box and problem.count > 1 else _footprint_passes(tiling)
    return tiling, [*earlier, last._replace(into=None)]
