"""The CPU's loops for weights that differ by row. The arrays are contiguous planes of one dtype.

`row_of` and `column_of` give the source index for each position under the weights, or -1 where `cval` stands there.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from haloconv_workers.engines.cpu.compiling import compiled
from haloconv_workers.engines.cpu.sizes import GROUP_TAPS, LINE_BYTES, STRIP_BYTES
from haloconv_workers.engines.cpu.taps import sum_strip
from haloconv_workers.engines.cpu.vectors import Vectors

_BAND_ROWS = 6
"""The rows that share each load from the source. A cache line of sums for each takes 12 of AVX2's 16 registers."""


@intrinsic  # type: ignore[untyped-decorator]
def _sum_lines(
    typing: Any, source: Any, at: Any, offsets: Any, weights: Any, shared: Any, target: Any
) -> tuple[Any, Any]:
    """`target[r, at + i] = sum(weights[k, r] * source[at + offsets[k] + i])` for one cache line of `i`.

    Weights of zero are left out, so that no hole spreads through them. The range `shared` of `k` must have none.
    """
    signature = numba.void(source, at, offsets, weights, shared, target)

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        x, steps, w, y = (context.make_array(signature.args[i])(context, builder, values[i]) for i in (0, 2, 3, 5))
        index = values[1].type
        vectors = Vectors(context, builder, source.dtype, LINE_BYTES * 8 // source.dtype.bitwidth)
        totals = [vectors.total() for _ in range(_BAND_ROWS)]
        start, stop = cgutils.unpack_tuple(builder, values[4])
        for first, end, has_zeros in [(index(0), start, True), (start, stop, False), (stop, steps.nitems, True)]:
            with cgutils.for_range_slice(builder, first, end, index(1)) as (k, _):
                line = vectors.load(x, builder.add(values[1], builder.load(builder.gep(steps.data, [k]))))
                factors = builder.gep(w.data, [builder.mul(k, index(_BAND_ROWS))])
                for row, total in enumerate(totals):
                    weight = builder.load(builder.gep(factors, [index(row)]))
                    is_used = builder.fcmp_unordered("!=", weight, weight.type(0)) if has_zeros else cgutils.true_bit
                    with builder.if_then(is_used):
                        vectors.accumulate(total, vectors.spread(weight), line)
        rows, columns = cgutils.unpack_tuple(builder, y.shape)
        for row, total in enumerate(totals):
            with builder.if_then(builder.icmp_signed("<", index(row), rows)):
                vectors.store(builder.load(total), y, builder.add(values[1], builder.mul(columns, index(row))))

    return signature, generate


@compiled
def _first_range_without_zeros(weights: Any) -> tuple[int, int]:
    """The start and stop of the first stretch of source rows that have a weight for all `_BAND_ROWS` rows."""
    start = 0
    for k in range(len(weights)):
        has_zero = False
        for row in range(_BAND_ROWS):
            has_zero |= weights[k, row] == 0
        if has_zero and start < k:
            return start, k
        if has_zero:
            start = k + 1
    return start, len(weights)


@compiled
def _sum_group(values: Any, offsets: Any, weights: Any, group: Any) -> None:
    """Fill up to `_BAND_ROWS` rows from the source rows that begin at `offsets`."""
    rows, columns = group.shape
    lanes = LINE_BYTES // values.itemsize
    if columns >= lanes:
        shared = _first_range_without_zeros(weights)
        for i in range(0, columns, lanes):
            # The last line overlaps the one before it, so that none passes the end of the row.
            _sum_lines(values, min(i, columns - lanes), offsets, weights, shared, group)
        return
    group[:] = 0
    for row in range(rows):
        for k in range(offsets.size):
            if weights[k, row] != 0:
                for i in range(columns):
                    group[row, i] += weights[k, row] * values[offsets[k] + i]


@compiled
def sum_band(source: Any, row_of: Any, cval: float, band: Any, target: Any) -> None:
    """Apply a `Band`. The source has the target's columns."""
    rows, columns = target.shape
    taps = band.shape[1]
    offsets = np.empty(taps + _BAND_ROWS - 1, np.int64)
    weights = np.empty((offsets.size, _BAND_ROWS), band.dtype)
    beyond = np.empty(_BAND_ROWS)
    for top in range(0, rows, _BAND_ROWS):
        group = target[top : top + _BAND_ROWS]
        depth = taps + len(group) - 1
        for k in range(depth):
            offsets[k] = max(row_of[top + k], 0) * columns
        weights[:] = 0
        beyond[:] = 0
        for row in range(len(group)):
            for k in range(taps):
                if row_of[top + row + k] >= 0:
                    weights[row + k, row] = band[top + row, k]
                elif band[top + row, k] != 0:
                    beyond[row] += band[top + row, k] * cval
        _sum_group(source.reshape(-1), offsets[:depth], weights[:depth], group)
        for row in range(len(group)):
            if beyond[row] != 0:
                for i in range(columns):
                    group[row, i] += beyond[row]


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
    starts, spans, scales, weights = runs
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
            down, left, count, at, stride = spans[run]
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
