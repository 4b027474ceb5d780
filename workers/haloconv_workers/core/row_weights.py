"""Weights that are the same all along a row of a map, but differ from one row to the next."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.layout import Array, Layout
from haloconv_workers.core.region import Shape

WIDE_STRIDES = range(4, 257, 4)
"""The GPU reads four values at once."""


class Band(NamedTuple):
    """Weights across the rows: `out[r, c] = sum(weights[r, k] * x[r + k - reach, c])`. Zeros are left out."""

    weights: Array


class Runs(NamedTuple):
    """Weights along the rows, in runs. The output's row `r` is the sum of the runs `starts[r]` to `starts[r + 1]`.

    To `out[r, c]`, a run adds `scale * weights[at + k] * x[r + down, c + left + k * stride]` for each `k < count`.
    """

    starts: Array
    spans: Array
    """For each run: `down`, `left`, `count`, `at` and `stride`. A stride is 1 or one of `WIDE_STRIDES`."""
    scales: Array
    weights: Array

    @classmethod
    def of(
        cls, down: Array, left: Array, count: Array, at: Array, scales: Array, weights: Array, stride: Array = 1
    ) -> Runs:
        """From arrays that broadcast to the shape (rows, runs in a row). Empty runs are dropped."""
        *columns, scales = np.broadcast_arrays(down, left, count, at, stride, scales)
        kept = (columns[2] > 0) & (scales != 0)
        starts = np.concatenate([[0], np.cumsum(kept.sum(1))])
        spans = np.stack([column[kept] for column in columns], 1)
        return cls(starts.astype(np.int64), spans.astype(np.int64), scales[kept], weights)


class Load(NamedTuple):
    """The size of a row's weights, on average over a grid and at most."""

    taps: float
    """The mean count of values that one output reads."""
    stored: float
    """The mean count of numbers in the table."""
    most_stored: int


class RowWeights(ABC):
    """A rule that gives the weights of any row. A block makes the table for its own rows only."""

    averages = True
    """Whether each row's weights sum to 1."""
    is_band = False
    """Whether the tables are a `Band`, and not `Runs`."""

    @property
    @abstractmethod
    def reach(self) -> tuple[int, int]:
        """How far any output looks across the rows, and along them."""

    @property
    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def table(self, rows: Array) -> Band | Runs:
        """The weights for these rows of the volume, in float64."""


class RowProblem(NamedTuple):
    """A source array to be filtered into a target array. The arrays lie as those of a `Problem` do."""

    weights: RowWeights
    row_axis: int
    column_axis: int | None
    boundary: Boundary
    source: Layout
    target: Layout
    offset: Shape
    first_row: int
    """The row of the volume at which the target begins."""
    volume_rows: int

    @property
    def rows(self) -> int:
        return self.target.shape[self.row_axis]

    def table(self) -> Band | Runs:
        return self.weights.table((self.first_row + np.arange(self.rows)) % self.volume_rows)

    @property
    def table_key(self) -> tuple[object, ...]:
        return self.weights, self.first_row, self.rows, self.target.dtype

    @property
    def table_bytes(self) -> int:
        """A bound on the size of the table for this many rows, wherever they lie."""
        return min(self.rows * self.weights.load.most_stored * 8, self.all_table_bytes)

    @property
    def all_table_bytes(self) -> int:
        load = self.weights.load
        return int(self.volume_rows * load.stored + load.most_stored) * 8


class Tables(tuple[Array, ...]):
    """The arrays of a table as a device holds them, in a form that its cache can weigh."""

    __slots__ = ()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)
