"""Stores the rows of a table block by block, and reads them back in the order of their positions.

The grid is cut into fixed *cells*, and each cell that has rows is one stored object. The objects have the keys of a
hidden array's chunks, so listings, audits and cleaning up treat them as any other array's. An object holds::

    positions within the cell (uint32) | column 0 | column 1 | ... | CRC-32 of all that
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv.array_io.listing import Listing
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.design.sinks import ArraySink
from haloconv.outputs.arrangement import Arrangement
from haloconv_workers.core.errors import InputError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime

_POSITION = np.dtype("<u4")
_CHECKSUM_BYTES = 4
_BATCH_ROWS = 1 << 20
"""The most rows in one batch. Sorting holds about twice as many, and those of one cell."""


class Rows(NamedTuple):
    """Some rows of a table."""

    indices: tuple[Array, ...]
    """For each axis of the grid, the index of each row."""
    columns: Array
    """The values, as an array of the shape (columns, rows). Each of the program's outputs is a column."""


class _Numbered(NamedTuple):
    """Rows whose positions are the numbers of their voxels in C order."""

    numbers: Array
    columns: Array

    @classmethod
    def first_of(cls, batches: list[_Numbered], count: int) -> _Numbered:
        """The first `count` rows of all these batches together, in C order."""
        numbers = np.concatenate([batch.numbers for batch in batches])
        order = np.argsort(numbers, kind="stable")[:count]
        return cls(numbers[order], np.concatenate([batch.columns for batch in batches], axis=1)[:, order])


@dataclass(frozen=True)
class RowSink(ArraySink):
    """A table with a row for each voxel at which the program's first output is not NaN.

    The array has the grid's shape and the columns' dtype. Its chunks are the cells, and it has no shards.
    """

    columns: int
    """The number of the program's outputs. They must have names, even if there is one."""

    @classmethod
    def of(cls, array: ZarrArray, columns: int) -> RowSink:
        if array.sharding or math.prod(array.chunks) > np.iinfo(_POSITION).max or array.dtype.kind != "f":
            raise ValueError("A table's array needs a float dtype, no shards, and cells of under 2^32 voxels.")
        return cls(array, Arrangement(tuple(range(len(array.shape)))), columns)

    @property
    def keeps_axes(self) -> bool:
        return False

    def result_shape(self, block: Shape) -> Shape:
        return self.columns, *block

    def copied_bytes(self, block: Shape) -> int:
        # At worst every voxel gives a row.
        return self.block_bytes(block) + math.prod(block) * _POSITION.itemsize

    def leaves_out(self, value: float) -> bool:
        return math.isnan(value)

    def encode(self, runtime: Runtime, block: Region, result: Array) -> dict[str, bytes | None]:
        """The object of each of a block's cells, by its key, or None if it has no rows. Only rows leave the device."""
        xp = runtime.xp
        objects: dict[str, bytes | None] = {}
        for cell in block.split(self.array.chunks):
            (key,) = self.array.keys_in(cell)
            # On a GPU, one copy of the cell costs less than the many small kernels that index it along each axis.
            values = result[(slice(None), *cell.slices(block))].reshape(self.columns, -1)
            # Only NaN differs from itself.
            positions = xp.flatnonzero(values[0] == values[0])
            objects[key] = None
            if positions.size:
                columns = values.take(positions, axis=1)
                content = runtime.download(positions).astype(_POSITION).tobytes()
                content += runtime.download(columns).astype(self.array.dtype.newbyteorder("<")).tobytes()
                objects[key] = content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")
        return objects

    def _read_cell(self, cell: Region) -> _Numbered:
        """The rows of a cell that is listed as stored. Raises InputError or OSError."""
        (key,) = self.array.keys_in(cell)
        store = self.array.store
        if (stored := store.read(key)) is None:
            raise InputError(f"{store.label(key)} was there when the run listed it, and is gone.")
        content = stored[:-_CHECKSUM_BYTES]
        if not content or zlib.crc32(content) != int.from_bytes(stored[-_CHECKSUM_BYTES:], "little"):
            raise InputError(f"The rows in {store.label(key)} are damaged.", "Delete that file.")
        dtype = self.array.dtype.newbyteorder("<")
        count = len(content) // (_POSITION.itemsize + self.columns * dtype.itemsize)
        within = np.unravel_index(np.frombuffer(content, _POSITION, count), cell.shape)
        numbers = np.ravel_multi_index([index + start for index, start in zip(within, cell.start)], self.array.shape)
        columns = np.frombuffer(content, dtype, offset=count * _POSITION.itemsize)
        return _Numbered(numbers, columns.reshape(self.columns, count))

    def _layers(self) -> Iterator[Region]:
        """The thinnest slabs of whole cells such that all rows of one slab come before those of the next in C order."""
        shape, cell = self.array.shape, self.array.chunks
        thin_axes = len(list(itertools.takewhile(lambda length: length == 1, map(min, cell, shape))))
        return Region.whole(shape).split(cell[: thin_axes + 1] + shape[thin_axes + 1 :])

    def _first_rows(self, cells: Iterable[Region], start: int) -> _Numbered:
        """One batch of these cells' rows, from the voxel with the number `start` on."""
        batches = []
        held = 0
        for numbers, columns in map(self._read_cell, cells):
            later = numbers >= start
            batches.append(_Numbered(numbers[later], columns[:, later]))
            held += len(batches[-1].numbers)
            # Rows beyond the batch are dropped now and then, so that memory stays bounded.
            if held > 2 * _BATCH_ROWS:
                batches = [_Numbered.first_of(batches, _BATCH_ROWS)]
                held = _BATCH_ROWS
        return _Numbered.first_of(batches, _BATCH_ROWS)

    def sorted_rows(self, listing: Listing) -> Iterator[Rows]:
        """All rows in C order, in batches of a bounded size. A layer with many rows is read once for each batch."""
        for layer in self._layers():
            cells = [cell for cell in layer.split(self.array.chunks) if not listing.absent_in(cell)]
            start = 0
            while cells:
                numbers, columns = self._first_rows(cells, start)
                if len(numbers):
                    yield Rows(np.unravel_index(numbers, self.array.shape), columns)
                if len(numbers) < _BATCH_ROWS:
                    break
                start = numbers[-1] + 1
