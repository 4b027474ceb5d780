"""Encodes blocks as the tiles of their file, and stores those as the objects of a `TiledArray`."""

from __future__ import annotations

import contextlib

from haloconv.array_io.array import IoResources, is_only_holes
from haloconv.array_io.tiles.array import TiledArray
from haloconv.array_io.tiles.tile_index import TileIndex
from haloconv.base.ordered import ordered_map
from haloconv.stores.store import WritableStore, batched, write_failure
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region


class TileWriter:
    """A `Writer` for an array whose objects hold a file's tiles."""

    def __init__(self, array: TiledArray, io: IoResources) -> None:
        self._array = array
        self._io = io

    def _encoded(self, values: Array) -> bytes | None:
        """The content of an object, or None if it is left out."""
        if is_only_holes(values, self._array.fill):
            return None
        tiles = self._array.tiling.encode(values, self._array.fill)
        return b"".join([TileIndex.before(tiles).encode(), *tiles])

    def write(self, region: Region, values: Array) -> list[str]:
        array = self._array
        store = array.store
        assert isinstance(store, WritableStore)
        count = max(1, self._io.batch_bytes // array.chunk_bytes)
        parts = (values[part.slices(region)] for part in region.split(array.objects))
        left_out = []
        # One batch of objects is encoded while the one before it is written.
        with contextlib.closing(ordered_map(self._io.pool, count, self._encoded, parts)) as contents:
            try:
                for batch in batched(zip(array.keys_in(region), contents), count):
                    left_out += [key for key, content in batch if content is None]
                    store.write_many({key: content for key, content in batch if content}, self._io.durable)
                store.remove(left_out)
            except OSError as error:
                raise write_failure(store, error) from error
        return left_out
