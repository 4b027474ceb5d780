"""Reads a finished table back, as the arrays that its rows were taken from."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from haloconv.outputs.formats.table_format import TableFormat
from haloconv.outputs.product import Publication
from haloconv.outputs.result_grid import ResultGrid
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape


def _positions(indices: Array, stored: Sequence[int]) -> Array:
    """The positions in the result of a column of indices. `stored` has the index of each position."""
    order = np.argsort(stored)
    positions: Array = order[np.searchsorted(stored, indices, sorter=order).clip(max=len(order) - 1)]
    if not np.array_equal(np.asarray(stored)[positions], indices):
        raise ValueError("a row lies outside the result")
    return positions


class PublishedTable:
    """The positions and the measured values of all the rows in a file."""

    def __init__(self, publication: Publication, path: str, grid: ResultGrid, arrays: int) -> None:
        """Read the file at a local `path`. `arrays` columns follow the indices. Raises ValueError or OSError."""
        assert isinstance(publication.format, TableFormat)
        self.path = publication.path
        self._shape = grid.shape
        self._stored = [grid.stored_indices(axis) or range(length) for axis, length in enumerate(grid.shape)]
        ndim = len(grid.shape)
        numbers = [np.empty(0, np.intp)]
        values = [np.empty((arrays, 0))]
        for batch in publication.format.read_numbers(path, ndim + arrays):
            numbers.append(np.ravel_multi_index(list(map(_positions, batch[:ndim], self._stored)), grid.shape))
            values.append(batch[ndim:])
        self._numbers = np.concatenate(numbers)
        self._values = np.concatenate(values, axis=1)
        if (np.diff(self._numbers) <= 0).any():
            raise ValueError("its rows are not in the order of their positions")

    def some_rows(self, count: int, rng: np.random.Generator) -> list[Shape]:
        """The positions of up to this many rows."""
        chosen = rng.choice(self._numbers, min(count, len(self._numbers)), replace=False)
        return list(zip(*(along.tolist() for along in np.unravel_index(chosen, self._shape))))

    def indices_of(self, position: Sequence[int]) -> list[int]:
        """The indices that the table gives for a position in the result."""
        return [int(stored[at]) for stored, at in zip(self._stored, position)]

    def read(self, region: Region) -> Array:
        """A region of each array. It is NaN where the table has no row."""
        first, last = np.ravel_multi_index(tuple(zip(region.start, np.subtract(region.stop, 1))), self._shape)
        rows = slice(*np.searchsorted(self._numbers, [first, last + 1]))
        positions = np.transpose(np.unravel_index(self._numbers[rows], self._shape)) - region.start
        is_inside = ((positions >= 0) & (positions < region.shape)).all(axis=1)
        arrays: Array = np.full((len(self._values), *region.shape), np.nan)
        arrays[:, *positions[is_inside].T] = self._values[:, rows][:, is_inside]
        return arrays
