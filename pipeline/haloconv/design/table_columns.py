"""Turns the stored rows of a table into the columns of its file."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from haloconv.axes.axis import label
from haloconv.design.computing import FittedImage
from haloconv.design.rows import Rows
from haloconv.outputs.tables import Batch, Column
from haloconv.steps.fitted import FittedResult
from haloconv_workers.core.layout import DType


def table_rows(
    fitted: FittedImage, result: FittedResult, dtype: DType
) -> tuple[tuple[Column, ...], Callable[[Rows], Batch]]:
    """The columns of a table, and the function that gives their values for some of its rows."""
    axes = result.grid.axes
    indices = (Column(label(axes, axis), np.dtype(np.int64)) for axis in range(len(axes)))
    columns = *indices, *(Column(name, dtype) for name in result.names)
    return columns, lambda rows: [*rows.indices, *rows.columns]
