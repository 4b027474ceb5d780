"""The CPU's loops for weights that differ by row. The arrays are contiguous planes of one dtype.

`row_of` and `column_of` give the source index for each position under the weights, or -1 where `cval` stands there.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from haloconv_workers.engines.cpu.compiling import compiled
from haloconv_workers.engines.cpu.sizes import GROUP_TAPS, STRIP_BYTES
from haloconv_workers.engines.cpu.taps import sum_strip


@compiled
def sum_band(source: Any, row_of: Any, cval: float, band: Any, target: Any) -> None:
    """Apply a `Band`. The source has the target's columns."""
    rows, columns = target.shape
    lanes = STRIP_BYTES // source.itemsize
    values = source.reshape(-1)
    out = target.reshape(-1)
    all_offsets = np.empty(band.shape[1], np.int64)
    all_weights = np.empty(band.shape[1], band.dtype)
    for row in range(rows):
        count = 0
        beyond = 0.0
        for k in range(band.shape[1]):
            if band[row, k] != 0 and row_of[row + k] < 0:
                beyond += band[row, k] * cval
            elif band[row, k] != 0:
                all_offsets[count] = row_of[row + k] * columns
                all_weights[count] = band[row, k]
                count += 1
        offsets = all_offsets[:count]
        weights = all_weights[:count]
        if columns >= lanes:
            for i in range(0, columns, lanes):
                # The last strip overlaps the one before it, so that none passes the end of the row.
                at = min(i, columns - lanes)
                sum_strip(values, at, offsets, weights, out, row * columns + at, False)
        else:
            target[row] = 0
            for k in range(count):
                for i in range(columns):
                    target[row, i] += weights[k] * values[offsets[k] + i]
        if beyond != 0:
            for i in range(columns):
                target[row, i] += beyond


@compiled
def _gather(row: Any, column_of: Any, first: int, cval: float, line: Any) -> None:
    """Fill `line` with the values at the row's positions from `first` on. They may lie beyond its ends."""
    start = min(max(-first, 0), line.size)
    stop = max(min(row.size - first, line.size), start)
    inside = row[first + start : first + stop]
    middle = line[start:stop]
    for i in range(middle.size):
        middle[i] = inside[i]
    for i in range(start):
        line[i] = cval if column_of[i] < 0 else row[column_of[i]]
    for i in range(stop, line.size):
        line[i] = cval if column_of[i] < 0 else row[column_of[i]]


@compiled
def sum_runs(source: Any, row_of: Any, column_of: Any, offset: int, cval: float, runs: Any, target: Any) -> None:
    """Apply `Runs`. The target's column 0 lies over the source's column `offset`."""
    starts, places, scales, weights = runs
    rows, columns = target.shape
    lanes = STRIP_BYTES // source.itemsize
    row_reach = (row_of.size - rows) // 2
    column_reach = (column_of.size - columns) // 2
    line = np.zeros(column_of.size + lanes, source.dtype)
    sums = np.zeros(columns + lanes, source.dtype)
    steps = np.empty(GROUP_TAPS, np.int64)
    for row in range(rows):
        out = target[row]
        out[:] = 0
        for run in range(starts[row], starts[row + 1]):
            down, left, count, at, stride = places[run]
            for k in range(min(count, GROUP_TAPS)):
                steps[k] = k * stride
            held = line[: columns + (count - 1) * stride]
            source_row = row_of[row + down + row_reach]
            if source_row < 0:
                held[:] = cval
            else:
                _gather(source[source_row], column_of[column_reach + left :], offset + left, cval, held)
            for k in range(0, count, GROUP_TAPS):
                group = weights[at + k : at + min(count, k + GROUP_TAPS)]
                for i in range(0, columns, lanes):
                    sum_strip(line, i + k * stride, steps, group, sums, i, k > 0)
            scale = scales[run]
            for i in range(columns):
                out[i] += scale * sums[i]
