"""Weights that differ by row on the CPU, one plane at a time."""

from __future__ import annotations

import functools

import numpy as np

from haloconv_workers.core.boundary import fold
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.row_weights import RowProblem, Tables
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import narrow

_SECONDS_PER_TAP_BYTE = 0.009e-9
_SECONDS_PER_COPIED_BYTE = 0.15e-9
_BYTES_PER_POSITION = 64
"""For the indices and buffers of one position along a row or a column."""


def _indices(problem: RowProblem, axis: int, reach: int) -> Array:
    """The source index for each position under the weights along an axis, or -1 for the constant value."""
    positions = problem.offset[axis] + np.arange(-reach, problem.target.shape[axis] + reach)
    length = problem.source.shape[axis]
    mode = problem.boundary.modes[axis]
    if mode == "constant":
        return np.where((positions < 0) | (positions >= length), -1, positions)
    return fold(positions, length, mode)


def _planes(problem: RowProblem, array: Array) -> Array:
    """A view whose last two axes are the rows and the columns."""
    if problem.column_axis is None:
        return np.moveaxis(array, problem.row_axis, -1)[..., None]
    return np.moveaxis(array, (problem.row_axis, problem.column_axis), (-2, -1))


def _bind(problem: RowProblem, runtime: Runtime) -> Operation:
    from haloconv_workers.engines.cpu.rows_loop import sum_band, sum_runs

    dtype = problem.target.dtype
    cval = float(problem.boundary.cval)
    row_reach, column_reach = problem.weights.reach

    def narrowed() -> Tables:
        return Tables(narrow(part, dtype) if part.dtype.kind == "f" else part for part in problem.table())

    def run(source: Array, target: Array) -> None:
        table = tuple(runtime.spectra.get(problem.table_key, narrowed))
        row_of = _indices(problem, problem.row_axis, row_reach)
        axis = None if problem.weights.is_band else problem.column_axis
        column_of = None if axis is None else _indices(problem, axis, column_reach)
        sources = _planes(problem, source)
        targets = _planes(problem, target)
        for index in np.ndindex(targets.shape[:-2]):
            x = np.require(sources[index], dtype, ["C", "A"])
            plane = targets[index]
            out = plane if plane.flags.c_contiguous else np.empty(plane.shape, dtype)
            if axis is None:
                sum_band(x, row_of, cval, table[0], out)
            else:
                sum_runs(x, row_of, column_of, problem.offset[axis], cval, table, out)
            if out is not plane:
                plane[...] = out

    return run


def scheme(problem: RowProblem) -> Scheme:
    axes = [axis for axis in (problem.row_axis, problem.column_axis) if axis is not None]
    planes = sum(int(np.prod([layout.shape[axis] for axis in axes])) for layout in (problem.source, problem.target))
    positions = sum(problem.target.shape[axis] for axis in axes) + 2 * sum(problem.weights.reach)
    scratch = planes * problem.target.dtype.itemsize + positions * _BYTES_PER_POSITION
    per_byte = problem.weights.load.taps * _SECONDS_PER_TAP_BYTE + 2 * _SECONDS_PER_COPIED_BYTE
    detail = "a kernel for each latitude"
    return Scheme("direct", detail, problem.target.nbytes * per_byte, scratch, functools.partial(_bind, problem))
