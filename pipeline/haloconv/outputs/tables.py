"""A table that a job gives as its result, such as a list of peaks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from haloconv_workers.core.layout import Array, DType

Batch = Sequence[Array]
"""Some rows of a table, as one 1-D array for each column."""


class Column(NamedTuple):
    name: str
    dtype: DType
    """A column of text has the dtype `object`."""
    unit: str | None = None
    description: str | None = None


class Table(NamedTuple):
    columns: tuple[Column, ...]
    batches: Callable[[], Iterator[Batch]]
    """Gives all rows in their order, a batch at a time, so that the table is never whole in memory."""
