"""Turns the stored rows of a table into the columns of its file."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from haloconv.axes.axis import label
from haloconv.design.computing import FittedImage
from haloconv.design.rows import Rows
from haloconv.outputs.tables import Batch, Column
from haloconv.outputs.world_columns import world_columns
from haloconv.steps.fitted import FittedSteps
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.program import result_dtypes


def _measured_dtypes(fitted: FittedImage, steps: FittedSteps) -> list[DType]:
    """The dtype of each column of measured values.

    The first column is stored as floats with NaN where there is no row, so it gets the dtype that it had before.
    """
    dtypes = result_dtypes(steps.nodes, [image.array.dtype for image in fitted.inputs], fitted.arithmetic)
    chosen, *others = steps.outputs
    found = (dtypes[value].newbyteorder("=") for value in (steps.nodes[chosen.node].sources[0], *others))
    # 64-bit integers stay float64, in which they were stored and rounded. Parquet's readers lack float16.
    return [np.result_type(dtype, np.float32) if dtype.kind == "f" or dtype.itemsize == 8 else dtype for dtype in found]


def table_rows(fitted: FittedImage, steps: FittedSteps) -> tuple[tuple[Column, ...], Callable[[Rows], Batch]]:
    """The columns of the table that these steps give, and the function that gives their values for some of its rows.

    The columns are the indices, the measured values, and the positions in world coordinates. An index counts the
    input's stored voxels, unless the steps have changed the grid along that axis.
    """
    assert steps.result.table is not None
    grid = fitted.result_grid(steps)
    axes = range(len(grid.shape))
    dtypes = _measured_dtypes(fitted, steps)
    columns = [Column(label(steps.grid.axes, axis), np.dtype(np.int64)) for axis in axes]
    columns += map(Column, steps.names, dtypes, (unit or None for unit in steps.result.table.units))
    world = world_columns(grid, [column.name for column in columns], fitted.notes.warnings)

    def stored_index(axis: int, index: Array) -> Array:
        return np.array(stored, np.int64)[index] if (stored := grid.stored_indices(axis)) else index

    def as_batch(rows: Rows) -> Batch:
        measured = (values.astype(dtype) for values, dtype in zip(rows.columns, dtypes))
        positions = (values for group in world for values in group.values(rows.indices))
        return [*map(stored_index, axes, rows.indices), *measured, *positions]

    return (*columns, *(column for group in world for column in group.columns)), as_batch
