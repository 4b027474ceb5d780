"""Gives the client the encoded tiles of one level of a file, a box of them at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from haloconv.array_io.array import Reader, StoredArray, cells_in
from haloconv.array_io.tiles.array import TiledArray
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.array_io.tiles.tile_index import TileIndex
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, round_up

Tiles = Sequence[bytes | memoryview]


class TileSource(Protocol):
    """The tiles of one array. Its methods are safe on several threads, and raise InputError."""

    array: StoredArray
    tiling: TileEncoding

    def boxes(self) -> Iterator[Region]:
        """The array in boxes of whole tiles, each of a few megabytes."""

    def sizes(self, box: Region) -> Array:
        """The bytes of each tile of a box, in C order."""

    def tiles(self, box: Region) -> tuple[Tiles, TileIndex | None]:
        """The tiles of a box in C order, and their index if an object has them."""


class WorkersTiles(TileSource):
    """The tiles that workers have stored. A box is an object."""

    array: TiledArray

    def __init__(self, array: TiledArray) -> None:
        self.array = array
        self.tiling = array.tiling

    @functools.cached_property
    def _filled_tile(self) -> bytes:
        """Each tile of an object that was left out."""
        array = self.array
        return self.tiling.encode(np.full(self.tiling.tile, array.fill, array.dtype), array.fill)[0]

    def _index(self, box: Region) -> Shape:
        return next(cells_in(box, self.array.objects))

    def boxes(self) -> Iterator[Region]:
        return Region.whole(self.array.shape).split(self.array.objects)

    def sizes(self, box: Region) -> Array:
        index = self.array.index_of(self._index(box))
        return index.sizes if index else np.full(self.tiling.tiles_in(box).size, len(self._filled_tile))

    def tiles(self, box: Region) -> tuple[Tiles, TileIndex | None]:
        if found := self.array.tiles_of(self._index(box)):
            index, tiles = found
            return tiles, index
        return [self._filled_tile] * self.tiling.tiles_in(box).size, None


class ClientsTiles(TileSource):
    """Tiles that the client encodes from an array of plain chunks: once for their sizes, and once to write them.

    That serves a result so coarse that no block can cover a tile, and a job that began with plain chunks.
    """

    def __init__(self, array: StoredArray, tiling: TileEncoding, read: Reader) -> None:
        self.array = array
        self.tiling = tiling
        self._read = read

    def boxes(self) -> Iterator[Region]:
        return Region.whole(self.array.shape).split(tuple(map(round_up, self.array.objects, self.tiling.tile)))

    def sizes(self, box: Region) -> Array:
        tiles, _ = self.tiles(box)
        return np.array([len(tile) for tile in tiles])

    def tiles(self, box: Region) -> tuple[Tiles, TileIndex | None]:
        self._read(box, values := np.empty(box.shape, self.array.dtype))
        return self.tiling.encode(values, self.array.fill), None
