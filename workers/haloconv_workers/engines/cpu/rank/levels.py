"""Any rank of a box of 8-bit values, at a cost that doesn't grow with the box's width or height.

Each column of the box has a histogram, which moves down a row at a time. The box's histogram moves along the row, by
adding one column's and subtracting another's. The idea is from Perreault and Hébert, "Median filtering in constant
time" (2007). Here the histograms are cumulative, so vectors find a rank by counting, whatever the values are.
"""

from __future__ import annotations

import math

import numpy as np

from haloconv_workers.core.layout import Array
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.rank_problem import RankProblem, holes_in
from haloconv_workers.core.region import tile_with_halo
from haloconv_workers.engines.cpu.rank.tiles import TileFilter, Tiling, grid_offsets
from haloconv_workers.engines.cpu.sizes import LEVELS

_MOST_IN_COLUMN = 255
_MOST_IN_BOX = 65534
"""A column's counts have 8 bits, and those of a box have 16."""
_WIDEST_TILE = 2048
"""The histograms of this many columns fit a core's second cache."""
_TILE_VALUES = 1 << 20
_SECONDS_PER_HISTOGRAM = 15e-9
"""For one update of all its levels."""
_BYTES_PER_PADDED_VOXEL = 6
"""For the levels of a tile, its holes and its result."""
_BYTES_PER_WINDOW_VOXEL = 32


def _tile_filter(tiling: Tiling) -> TileFilter:
    from haloconv_workers.engines.cpu.rank.levels_loop import slide_columns

    problem = tiling.problem
    # A line is an image of one row.
    *depths, height, width = (1, *problem.taps)
    *planes, rows, columns = (1, *tiling.shape)
    *plane_strides, row_stride, _ = (0, *map(int, tiling.strides))
    layers = grid_offsets(list(map(range, depths)), plane_strides)
    corners = grid_offsets(list(map(range, planes)), plane_strides)
    lowest = np.iinfo(problem.dtype).min
    ranks = problem.ranks()
    if problem.hole_rule == "propagate":
        ranks[:-1] = -1
    value_of_level = np.append(np.arange(LEVELS) + lowest, problem.nodata or 0).astype(problem.dtype)

    def filter_tile(work: Array, out: Array) -> None:
        values = tiling.gathered(work)
        levels = np.subtract(values, lowest, dtype=np.int16)
        if problem.may_have_holes:
            levels[holes_in(values, problem.nodata)] = LEVELS
        chosen = np.empty((corners.size, rows, columns), np.int16)
        for corner, plane in zip(corners, chosen):
            slide_columns(levels.ravel()[corner:], layers, row_stride, height, width, ranks, plane)
        out[...] = value_of_level[chosen.reshape(tiling.shape)]
        if problem.hole_rule == "preserve" and problem.may_have_holes:
            out[levels[tiling.own_voxels] == LEVELS] = problem.hole

    return filter_tile


def levels_scheme(problem: RankProblem) -> Scheme | None:
    """The scheme for a box of 8-bit values, unless its counts would overflow."""
    fits = problem.count <= _MOST_IN_BOX and problem.count // problem.taps[-1] <= _MOST_IN_COLUMN
    if problem.dtype.itemsize > 1 or not problem.is_box or not fits:
        return None
    *others, length = problem.target.shape
    narrow = (*others, math.ceil(length / math.ceil(length / _WIDEST_TILE)))
    tiling = Tiling(problem, tile_with_halo(narrow, problem.taps, _TILE_VALUES))
    *depths, _, _ = (1, *problem.taps)
    *planes, rows, _ = (1, *tiling.shape)
    *_, covered_rows, covered_columns = (1, *tiling.covered)
    updates = math.prod(planes) * covered_columns * (covered_rows * math.prod(depths) + rows)
    scratch = tiling.work_bytes(1) + tiling.padded_size * _BYTES_PER_PADDED_VOXEL
    scratch += covered_columns * LEVELS + problem.count * _BYTES_PER_WINDOW_VOXEL
    seconds = tiling.seconds(updates * _SECONDS_PER_HISTOGRAM)
    return Scheme(
        "histogram", f"by columns, in {tiling.detail}", seconds, scratch, lambda _: tiling.bind(_tile_filter(tiling))
    )
