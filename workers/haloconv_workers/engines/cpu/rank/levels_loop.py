"""The loop that slides the histograms of columns through one plane of 8-bit values. Compiled by numba.

Each loop over the levels stays in 8 or 16 bits, so that it becomes a few vector instructions.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import uint8, uint16, uint64

from haloconv_workers.engines.cpu.compiling import compiled
from haloconv_workers.engines.cpu.sizes import LEVELS

_STEP = np.repeat(np.array([0, 1], np.uint8), LEVELS)
"""From entry `LEVELS - v` on, this is the histogram of the one value v."""


@compiled
def slide_columns(levels: Any, layers: Any, stride: int, height: int, width: int, ranks: Any, chosen: Any) -> None:
    """Fill the plane `chosen` with the level that has the wanted rank in each box, or else with LEVELS.

    `levels` is flat, with rows that are `stride` apart, and a hole has the level LEVELS. `layers` has where each of the
    first box's planes begins. `ranks` has the wanted rank for each count of valid values, or -1.
    """
    rows, columns = chosen.shape
    # Entry i of a histogram counts the values up to level i. The first column stays empty.
    by_column = np.zeros((columns + width, LEVELS), np.uint8)
    in_box = np.zeros(LEVELS, np.uint16)
    for row in range(rows + height - 1):
        for level in range(LEVELS):
            in_box[level] = 0
        for column in range(columns + width - 1):
            added = uint64(column + 1)
            for layer in layers:
                position = layer + row * stride + column
                entering = uint64(LEVELS - levels[uint64(position)])
                leaving = uint64(LEVELS - levels[uint64(position - height * stride)] if row >= height else 0)
                for level in range(LEVELS):
                    change = _STEP[entering + uint64(level)] - _STEP[leaving + uint64(level)]
                    by_column[added, level] += uint8(change)
            if row < height - 1:
                continue
            removed = uint64(max(column + 1 - width, 0))
            valid = uint16(in_box[LEVELS - 1] + by_column[added, LEVELS - 1] - by_column[removed, LEVELS - 1])
            rank = ranks[valid]
            most = uint16(rank)
            lower_levels = uint16(0)
            for level in range(LEVELS):
                count = uint16(in_box[level] + by_column[added, level] - by_column[removed, level])
                in_box[level] = count
                lower_levels = uint16(lower_levels + uint16(count <= most))
            # As 16 bits, the rank -1 is over every count, which gives LEVELS.
            if column >= width - 1:
                chosen[uint64(row - height + 1), uint64(column - width + 1)] = lower_levels
