"""An array of a hidden store whose objects hold the encoded tiles of the file that is to become the output."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from haloconv.array_io.array import IoResources, Reader, chunk_reader
from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.array_io.tiles.encoding import TileEncoding
from haloconv.array_io.tiles.tile_index import IN_OBJECT, TileIndex, checksum_of, index_bytes, tiles_name
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.chunk_keys import GridKeys
from haloconv.stores.store import Entry, join
from haloconv_workers.core.errors import DamageError, InputError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape


@dataclass(frozen=True)
class TiledArray(ZarrArray):
    """An array whose objects have the keys of a Zarr array's, and each hold a box of whole tiles.

    Listing, auditing and removing objects therefore work as they do for chunks. tile_index.py has their format.
    """

    tiling: TileEncoding
    folder: str
    """The folder of the store in which the output's tiles files lie."""

    @property
    def common(self) -> None:
        return None

    def encoding(self) -> str:
        return "the tiles of a file"

    def file_key(self, number: int) -> str:
        """The key of the tiles file with this number."""
        return join(self.folder, tiles_name(number))

    def _count(self, index: Shape) -> int:
        """The number of tiles in an object."""
        return self.tiling.tiles_in(self.chunk_region(index)).size

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        """An object whose tiles were moved counts as stored only while its tiles file has them."""
        grid = ObjectGrid.holding(indices, self.objects)
        longest_index = index_bytes(math.prod(self.tiling.counts(self.objects)))
        file_size = functools.cache(lambda number: self.store.size(self.file_key(number)) or 0)

        def is_stored(index: Shape, entry: Entry) -> bool:
            if entry.size > longest_index:
                return True
            try:
                found = TileIndex.parse(self.store.read(self.object_key(index)) or b"", self._count(index))
            except ValueError:
                return False
            return found.file == IN_OBJECT or max(stop for _, stop in found.spans()) <= file_size(found.file)

        entries = self.store.walk(self.key, GridKeys(self.key_encoding, grid))
        objects = ((self.key_encoding.parse(entry.key) or (), entry) for entry in entries)
        return Listing.of(grid, (own for own in objects if is_stored(*own)))

    def _read(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        try:
            return self.store.read(key, start, stop)
        except OSError as error:
            cause = f"Can't read {self.store.label(key)}: {error.strerror}."
            raise InputError(cause, "Restore access to it.") from error

    def _damage(self, index: Shape) -> DamageError:
        cause = f"The tiles of {self.store.label(self.object_key(index))} don't match their checksum."
        return DamageError(cause, "Delete that file, so that they are computed again.")

    def _fetch(self, index: Shape, stop: int | None) -> tuple[TileIndex, bytes] | None:
        """An object's index, and its bytes up to `stop`. None if it holds only the fill value."""
        if self.listing and not self.listing.has(index):
            return None
        if (content := self._read(self.object_key(index), 0, stop)) is None:
            self.check_absent(index)
            return None
        try:
            return TileIndex.parse(content, self._count(index)), content
        except ValueError:
            raise self._damage(index) from None

    def index_of(self, index: Shape) -> TileIndex | None:
        """An object's index, or None if the object holds only the fill value. Raises InputError."""
        found = self._fetch(index, index_bytes(self._count(index)))
        return found[0] if found else None

    def tiles_of(self, index: Shape) -> tuple[TileIndex, list[memoryview]] | None:
        """An object's index and its checked tiles, or None if it holds only the fill value. Raises InputError."""
        if (found := self._fetch(index, None)) is None:
            return None
        own, content = found
        if own.file == IN_OBJECT:
            tiles = [memoryview(content)[start:stop] for start, stop in own.spans()]
        else:
            tiles = [memoryview(self._read(self.file_key(own.file), *span) or b"") for span in own.spans()]
        if checksum_of(tiles) != own.checksum:
            raise self._damage(index)
        return own, tiles

    def reader(self, io: IoResources) -> Reader:
        def load(index: Shape) -> Array | None:
            found = self.tiles_of(index)
            return self.tiling.decode(found[1], self.chunk_region(index).shape, self.dtype) if found else None

        return chunk_reader(self, io, io.pool_for(self.store), load)
