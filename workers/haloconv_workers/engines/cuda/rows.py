"""Weights that differ by row on a GPU. See rows.cu."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.region import ceil_div
from haloconv_workers.core.row_weights import Band, RowProblem, RowWeights, Tables
from haloconv_workers.core.stencil import narrow
from haloconv_workers.cuda.frame import DIVISOR, Frame, divisor, record
from haloconv_workers.cuda.kernel import Kernel, Unit, launch_seconds
from haloconv_workers.cuda.runtime import CudaRuntime, on_cuda

_WARP = 32
_BAND_THREADS = 128
_LEAST_DEEP_REACH = 24
"""From this reach on, a warp takes 16 rows of a band, and not 8. It then reads less, but has more zeros to skip."""
_BAND_BYTES = 16
"""The bytes of one row that a thread owns."""
_TILE_ROWS = 64
_MOST_RUN_THREADS = 256
_RUN_COLUMNS = {4: (12, 20), 8: (12,)}
"""The columns that a thread may own, by the bytes of a value."""
_RUN_SETUP_COLUMNS = 4
"""A thread takes about as long to find its runs as to compute this many columns."""
_MAX_POSITION = 2**29
"""The kernels hold positions in 32 bits."""
_CHUNK = 512
_INSTRUCTIONS_A_TAP = 1.5


class _RunShape(NamedTuple):
    """How the thread blocks of `sum_runs` share a row."""

    blocks: int
    threads: int
    columns: int
    """The columns of one thread."""

    @classmethod
    def of(cls, length: int, real: DType) -> _RunShape:
        """The shape that covers a row of this length with the least work."""
        shapes = []
        for columns in _RUN_COLUMNS[real.itemsize]:
            blocks = ceil_div(length, _MOST_RUN_THREADS * columns)
            shapes.append(cls(blocks, _WARP * ceil_div(length, blocks * _WARP * columns), columns))
        return min(shapes, key=lambda shape: shape.blocks * shape.threads * (shape.columns + _RUN_SETUP_COLUMNS))


def _band_rows(weights: RowWeights) -> int:
    """The rows that a warp of `sum_band` owns."""
    return 16 if weights.is_band and weights.reach[0] >= _LEAST_DEEP_REACH else 8


def rows_unit(source: DType, real: DType, columns: int, is_dense: bool, band_rows: int = 8) -> Unit:
    """The kernels for rows of this many columns. `is_dense` says that a row's values are neighbours in both arrays."""
    runs = _RunShape.of(columns, real)
    return Unit.of(
        "rows.cu", source, real, IS_DENSE=int(is_dense), TILE_ROWS=_TILE_ROWS,
        BAND_THREADS=_BAND_THREADS, BAND_ROWS=band_rows, BAND_COLUMNS=_BAND_BYTES // real.itemsize,
        RUN_THREADS=runs.threads, RUN_COLUMNS=runs.columns, CHUNK=_CHUNK,
    )  # fmt: skip


def _grouped(band: Array, band_rows: int) -> Array:
    """A band's weights as `sum_band` reads them: by group of rows, then by source row, then by row of the group."""
    rows, taps = band.shape
    grouped = np.zeros((ceil_div(rows, band_rows), taps + band_rows - 1, band_rows), band.dtype)
    for row in range(band_rows):
        own = band[row::band_rows]
        grouped[: len(own), row : row + taps, row] = own
    return grouped


def _units(problem: RowProblem, frame: Frame) -> tuple[int, int]:
    """The number of thread blocks along a row, and across the rows."""
    if problem.weights.is_band:
        width = _WARP * _BAND_BYTES // problem.target.dtype.itemsize
        height = _BAND_THREADS // _WARP * _band_rows(problem.weights)
        return ceil_div(frame.x.size, width), ceil_div(frame.y.size, height)
    return _RunShape.of(frame.x.size, problem.target.dtype).blocks, frame.y.size


def _bind(problem: RowProblem, frame: Frame, runtime: CudaRuntime) -> Operation:
    dtype = problem.target.dtype
    is_dense = frame.x.source_stride == frame.x.target_stride == 1
    band_rows = _band_rows(problem.weights)
    unit = rows_unit(problem.source.dtype, dtype, frame.x.size, is_dense, band_rows)
    spans, groups = _units(problem, frame)
    second = groups if problem.weights.is_band else frame.sheets
    counts = [record(DIVISOR, *divisor(count)) for count in (spans, second)]
    blocks = spans * groups * frame.sheets

    def uploaded() -> Tables:
        table = problem.table()
        parts = [_grouped(table.weights, band_rows)] if isinstance(table, Band) else table
        return Tables(runtime.constant(narrow(part, dtype) if part.dtype.kind == "f" else part) for part in parts)

    table = runtime.spectra.get(problem.table_key, uploaded)
    if problem.weights.is_band:
        reach = problem.weights.reach[0]
        moved = frame._replace(y=frame.y._replace(shift=frame.y.shift - reach))
        depth = np.int32(2 * reach + band_rows)
        shared = _TILE_ROWS * (_WARP * _BAND_BYTES + _BAND_THREADS // _WARP * band_rows * dtype.itemsize)
        kernel = Kernel(unit, "sum_band", _BAND_THREADS, shared)
        return runtime.launcher(kernel, blocks, *table, moved.pack(dtype), *counts, depth)
    _, threads, columns = _RunShape.of(frame.x.size, dtype)
    shared = (2 * _CHUNK + threads * columns) * dtype.itemsize
    return runtime.launcher(Kernel(unit, "sum_runs", threads, shared), blocks, *table, frame.pack(dtype), *counts)


def scheme(gpu: Gpu, problem: RowProblem) -> Scheme:
    frame = Frame.of_rows(problem)
    if max(frame.y.source_size, frame.x.source_size, *problem.weights.reach) > _MAX_POSITION:
        raise JobError(f"a block of a map has over {_MAX_POSITION} rows or columns.", "Use smaller blocks.")
    band_rows = _band_rows(problem.weights)
    spans, groups = _units(problem, frame)
    blocks = spans * groups * frame.sheets
    instructions = problem.target.size / blocks * problem.weights.load.taps * _INSTRUCTIONS_A_TAP
    seconds = launch_seconds(gpu, problem.source.nbytes + problem.target.nbytes, blocks, instructions)
    scratch = problem.table_bytes + 8 * band_rows * (problem.rows + 2 * problem.weights.reach[0] + band_rows)
    return Scheme("direct", "weights for each latitude", seconds, scratch, on_cuda(_bind, problem, frame))
