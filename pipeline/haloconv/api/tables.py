"""Makes a NumPy table, with one record for each row, from the arrays of a result that is a table."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from haloconv.design.computing import FittedImage
from haloconv.design.rows import Rows
from haloconv.design.table_columns import table_rows
from haloconv.outputs.tables import Batch, Column
from haloconv.steps.fitted import FittedSteps
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape


def rows_in(block: Array, corner: Shape) -> Rows:
    """The rows in a NumPy or CuPy block of a table's arrays, on the host. `corner` is the block's first voxel."""
    found = (block[0] == block[0]).nonzero()
    arrays = (*found, block[(slice(None), *found)])
    *indices, columns = (own if isinstance(own, np.ndarray) else own.get() for own in arrays)
    return Rows(tuple(index + start for index, start in zip(indices, corner)), columns)


class TableForm(NamedTuple):
    """The columns of a table, and the function that gives their values."""

    columns: Sequence[Column]
    as_batch: Callable[[Rows], Batch]

    def table(self, parts: Sequence[Rows]) -> Array:
        """All these rows as a structured array, sorted by position."""
        indices = [np.concatenate(along) for along in zip(*(part.indices for part in parts))]
        order = np.lexsort(indices[::-1])
        values = np.concatenate([part.columns for part in parts], axis=1)
        batch = [np.asarray(own) for own in self.as_batch(Rows(tuple(own[order] for own in indices), values[:, order]))]
        table = np.empty(len(order), [(column.name, own.dtype) for column, own in zip(self.columns, batch)])
        for column, own in zip(self.columns, batch):
            table[column.name] = own
        return table


def table_form(fitted: FittedImage, steps: FittedSteps) -> TableForm:
    """The form of the table that these steps give."""
    return TableForm(*table_rows(fitted, steps))
