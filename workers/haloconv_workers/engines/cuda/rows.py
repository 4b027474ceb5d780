"""Weights that differ by row on a GPU. See rows.cu."""

from __future__ import annotations

import numpy as np

from haloconv_workers.core.device import Gpu
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.region import ceil_div
from haloconv_workers.core.row_weights import Band, RowProblem, Tables
from haloconv_workers.core.stencil import narrow
from haloconv_workers.cuda.frame import DIVISOR, Frame, divisor, record
from haloconv_workers.cuda.kernel import Kernel, Unit, launch_seconds
from haloconv_workers.cuda.runtime import CudaRuntime, on_cuda

_WARP = 32
_BAND_THREADS = 128
_BAND_ROWS = 8
_BAND_BYTES = 16
"""The bytes of one row that a thread owns."""
_TILE_ROWS = 64
_MOST_RUN_THREADS = 128
_RUN_COLUMNS = 12
_CHUNK = 512
_INSTRUCTIONS_A_TAP = 1.5


def _run_threads(columns: int) -> int:
    """The threads of a block of `sum_runs`: the fewest whole warps that cover a row in the fewest blocks."""
    blocks = ceil_div(columns, _MOST_RUN_THREADS * _RUN_COLUMNS)
    return _WARP * ceil_div(columns, blocks * _WARP * _RUN_COLUMNS)


def rows_unit(source: DType, real: DType, columns: int, is_dense: bool) -> Unit:
    """The kernels for rows of this many columns. `is_dense` says that a row's values are neighbours in both arrays."""
    return Unit.of(
        "rows.cu", source, real, IS_DENSE=int(is_dense), TILE_ROWS=_TILE_ROWS,
        BAND_THREADS=_BAND_THREADS, BAND_ROWS=_BAND_ROWS, BAND_COLUMNS=_BAND_BYTES // real.itemsize,
        RUN_THREADS=_run_threads(columns), RUN_COLUMNS=_RUN_COLUMNS, CHUNK=_CHUNK,
    )  # fmt: skip


def _grouped(band: Array) -> Array:
    """A band's weights as `sum_band` reads them: by group of rows, then by source row, then by row of the group."""
    rows, taps = band.shape
    grouped = np.zeros((ceil_div(rows, _BAND_ROWS), taps + _BAND_ROWS - 1, _BAND_ROWS), band.dtype)
    for row in range(_BAND_ROWS):
        own = band[row::_BAND_ROWS]
        grouped[: len(own), row : row + taps, row] = own
    return grouped


def _units(problem: RowProblem, frame: Frame) -> tuple[int, int]:
    """The number of thread blocks along a row, and across the rows."""
    if problem.weights.is_band:
        width = _WARP * _BAND_BYTES // problem.target.dtype.itemsize
        return ceil_div(frame.x.size, width), ceil_div(frame.y.size, _BAND_THREADS // _WARP * _BAND_ROWS)
    return ceil_div(frame.x.size, _run_threads(frame.x.size) * _RUN_COLUMNS), frame.y.size


def _bind(problem: RowProblem, frame: Frame, runtime: CudaRuntime) -> Operation:
    dtype = problem.target.dtype
    is_dense = frame.x.source_stride == frame.x.target_stride == 1
    unit = rows_unit(problem.source.dtype, dtype, frame.x.size, is_dense)
    spans, groups = _units(problem, frame)
    counts = [record(DIVISOR, *divisor(count)) for count in (spans, groups)]
    blocks = spans * groups * frame.sheets

    def uploaded() -> Tables:
        table = problem.table()
        parts = [_grouped(table.weights)] if isinstance(table, Band) else table
        return Tables(runtime.constant(narrow(part, dtype) if part.dtype.kind == "f" else part) for part in parts)

    table = runtime.spectra.get(problem.table_key, uploaded)
    if problem.weights.is_band:
        reach = problem.weights.reach[0]
        moved = frame._replace(y=frame.y._replace(shift=frame.y.shift - reach))
        depth = np.int32(2 * reach + _BAND_ROWS)
        shared = _TILE_ROWS * (_WARP * _BAND_BYTES + _BAND_THREADS // _WARP * _BAND_ROWS * dtype.itemsize)
        kernel = Kernel(unit, "sum_band", _BAND_THREADS, shared)
        return runtime.launcher(kernel, blocks, *table, moved.pack(dtype), *counts, depth)
    threads = _run_threads(frame.x.size)
    shared = (2 * _CHUNK + threads * _RUN_COLUMNS) * dtype.itemsize
    return runtime.launcher(Kernel(unit, "sum_runs", threads, shared), blocks, *table, frame.pack(dtype), *counts)


def scheme(gpu: Gpu, problem: RowProblem) -> Scheme:
    frame = Frame.of_rows(problem)
    spans, groups = _units(problem, frame)
    blocks = spans * groups * frame.sheets
    instructions = problem.target.size / blocks * problem.weights.load.taps * _INSTRUCTIONS_A_TAP
    seconds = launch_seconds(gpu, problem.source.nbytes + problem.target.nbytes, blocks, instructions)
    scratch = problem.table_bytes + 8 * _BAND_ROWS * (problem.rows + 2 * problem.weights.reach[0] + _BAND_ROWS)
    return Scheme("direct", "weights for each latitude", seconds, scratch, on_cuda(_bind, problem, frame))
