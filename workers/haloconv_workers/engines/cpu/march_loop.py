"""The loop that marches separable weights through the planes of one tile. Compiled by numba and cached on disk.

Arrays are flat, and tables give the offset of each plane, row and column. `CONSTANT` marks one beyond a constant face.
The innermost loops take no slices, since each would count a reference. Unsigned indices spare a test for negative ones.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import uint64

from haloconv_workers.engines.cpu.compiling import compiled
from haloconv_workers.engines.cpu.flat_arrays import CONSTANT
from haloconv_workers.engines.cpu.sizes import LINE_BYTES, STRIP_BYTES
from haloconv_workers.engines.cpu.taps import sum_strip

_ROWS_AHEAD = 2


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing: Any, array: Any, start: Any, count: Any) -> tuple[Any, Any]:
    """Ask the cache for this many values. They may lie beyond the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        step = values[1].type(LINE_BYTES * 8 // array.dtype.bitwidth)
        with cgutils.for_range_slice(builder, values[1], builder.add(values[1], values[2]), step) as (index, _):
            address = builder.bitcast(builder.gep(data, [index]), cgutils.voidptr_t)
            # For reading, into every level, as data.
            builder.call(prefetch, [address, word(0), word(3), word(1)])

    return numba.void(array, numba.intp, numba.intp), generate


@compiled
def march(source: Any, tables: Any, inside: Any, cval: Any, factors: Any, work: Any, target: Any, box: Any) -> None:
    """Each row is gathered, filtered along y and x into a ring of planes, and filtered along z into the target.

    Going row by row lets the core fetch the next rows from memory while it computes. A batch of planes is filtered
    along z together, so that the ring's rows come into the first cache once for all of them.

    `inside` is the range of the table's columns that lie within the source. `factors` has the positions and values of
    the non-zero weights along z, y and x. `work` is the gathered plane, a line and the ring. `box` has the pitch of
    their rows, the tile's height and width, the strides of the target's planes and rows, and the planes in a batch.
    """
    planes, rows, columns = tables
    first, stop = inside
    (z_taps, z_weights), (y_taps, y_weights), (x_taps, x_weights) = factors
    gathered, line, ring = work
    pitch, height, width, plane_stride, row_stride, batch = box
    depth, slot = ring.shape
    lanes = STRIP_BYTES // line.itemsize
    left = columns[first] if first < stop else 0
    y_offsets = y_taps * pitch
    z_offsets = np.empty((batch, z_taps.size), np.int64)
    written = 0
    for step, plane in enumerate(planes):
        ready = max(0, step + 1 - (depth - batch) - written)
        due = ready if ready == batch or step == planes.size - 1 else 0
        for z in range(due):
            for k, tap in enumerate(z_taps):
                z_offsets[z, k] = (written + z + tap) % depth * slot
        for i, row in enumerate(rows):
            to = i * pitch
            if plane == CONSTANT or row == CONSTANT:
                for j in range(columns.size):
                    gathered[uint64(to + j)] = cval
            else:
                for j in range(stop - first):
                    gathered[uint64(to + first + j)] = source[uint64(plane + row + left + j)]
                for j in range(columns.size - (stop - first)):
                    edge = j if j < first else j + stop - first
                    column = columns[uint64(edge)]
                    gathered[uint64(to + edge)] = cval if column == CONSTANT else source[uint64(plane + row + column)]
            later, ahead = divmod(i + _ROWS_AHEAD, rows.size)
            _prefetch(source, planes[min(step + later, planes.size - 1)] + rows[ahead] + left, stop - first)
            y = i - (rows.size - height)
            if y < 0:
                continue
            for x in range(0, columns.size, lanes):
                sum_strip(gathered, y * pitch + x, y_offsets, y_weights, line, x, False)
            for x in range(0, width, lanes):
                sum_strip(line, x, x_taps, x_weights, ring, step % depth * slot + y * pitch + x, False)
            later, ahead = divmod(y + _ROWS_AHEAD, height)
            for z in range(written, written + due):
                _prefetch(target, (z + later * batch) * plane_stride + ahead * row_stride, width)
                offsets = z_offsets[z - written]
                for x in range(0, width, lanes):
                    sum_strip(ring, y * pitch + x, offsets, z_weights, line, x, False)
                for x in range(width):
                    target[uint64(z * plane_stride + y * row_stride + x)] = line[uint64(x)]
        written += due
