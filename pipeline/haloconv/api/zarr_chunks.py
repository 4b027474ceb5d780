"""Lets the blocks of a lazy filter read a Zarr array with their own halos."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region

_KEPT_BYTES = 1 << 30


class ZarrChunks:
    """Keeps the latest decoded chunks, since neighbouring blocks need the same ones.

    It is made by a task, so it ends with the computation, and a later one sees what the store holds by then.
    """

    def __init__(self, array: Any, dtype: DType) -> None:
        self._array = array
        self._dtype = dtype
        self._decoded: Cache[Array] = Cache(_KEPT_BYTES, lambda chunk: chunk.nbytes)

    def __reduce__(self) -> tuple[type[ZarrChunks], tuple[Any, DType]]:
        return ZarrChunks, (self._array, self._dtype)

    def read(self, region: Region) -> Array:
        """The region may wrap round the array's faces."""
        shape = self._array.shape
        values = np.empty(region.shape, self._dtype)
        for piece in region.split(shape):
            self._read_inside(piece.folded(shape), values[piece.slices(region)])
        return values

    def _read_inside(self, region: Region, out: Array) -> None:
        array = self._array
        if array.shards:
            # A block is a whole shard, and its halo takes only the outermost chunks of the others.
            out[...] = array[region.slices()]
            return
        for part in region.split(array.chunks):
            index = tuple(start // size for start, size in zip(part.start, array.chunks))
            chunk = self._decoded.get(index, functools.partial(array.get_block_selection, index))
            corner = [-i * size for i, size in zip(index, array.chunks)]
            out[part.slices(region)] = chunk[part.moved(corner).slices()]
