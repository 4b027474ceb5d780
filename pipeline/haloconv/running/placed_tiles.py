"""The client's work on a file whose tiles workers have encoded: it puts each where the file's format wants it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np

from haloconv.array_io.in_place.raw_layout import write_at
from haloconv.array_io.in_place.writeback import start_writeback
from haloconv.array_io.tiles.array import TiledArray
from haloconv.array_io.tiles.tile_index import TileIndex
from haloconv.base.ordered import OrderedMap
from haloconv.outputs.image import Level
from haloconv.running.in_place import copy_stretch
from haloconv.running.tile_sources import TileSource
from haloconv.running.tiles_file import TilesFile
from haloconv_workers.core.errors import DamageError, RunError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region

R = TypeVar("R")

_BYTES_AT_ONCE = 32 << 20
"""Tiles are written so many bytes at a time. A box is often one tile wide, so only many boxes make long stretches."""
_BOOKKEEPING_BYTES = 512
"""About what Python takes to keep track of a box or a tile."""


class DamagedTilesError(Exception):
    """Some objects don't match their checksums. The one argument is a list of their keys."""


def _runs(offsets: Array, sizes: Array) -> Iterator[tuple[int, int]]:
    """The spans of tile numbers within which each tile follows the one before it in the file."""
    breaks = np.flatnonzero(offsets[1:] != offsets[:-1] + sizes[:-1]) + 1
    return itertools.pairwise([0, *breaks.tolist(), len(offsets)])


class _Move(NamedTuple):
    """What has to be written of one box."""

    tiles: dict[int, bytes | memoryview]
    """By their offsets in the file."""
    new_index: TileIndex | None
    """What takes the place of the box's object afterwards, if anything does."""

    @property
    def nbytes(self) -> int:
        """About the memory that it takes."""
        return _BOOKKEEPING_BYTES + sum(_BOOKKEEPING_BYTES + len(tile) for tile in self.tiles.values())


class _Placement(NamedTuple):
    """Where the tiles of one level are to lie. Both arrays have the shape of the grid of tiles."""

    source: TileSource
    offsets: Array
    sizes: Array

    def spans(self) -> Iterator[tuple[int, int]]:
        """The stretches of the file that the tiles fill."""
        offsets, sizes = self.offsets.ravel(), self.sizes.ravel()
        for first, stop in _runs(offsets, sizes):
            yield int(offsets[first]), int(offsets[stop - 1]) + int(sizes[stop - 1])

    def move_of(self, file: int | None, box: Region) -> _Move:
        """Read a box's tiles. None has to be written if the tiles file of this number has them already."""
        tiles, index = self.source.tiles(box)
        grid = self.source.tiling.tiles_in(box).slices()
        offsets, sizes = self.offsets[grid].ravel(), self.sizes[grid].ravel()
        if [len(tile) for tile in tiles] != sizes.tolist():
            raise RunError(f"Another run wrote to {self.source.array.name} while its tiles were put together.")
        if index and index.file == file:
            return _Move({}, None)
        new_index = index._replace(file=file, offsets=offsets) if index and file else None
        return _Move(dict(zip(offsets.tolist(), tiles)), new_index)


def _in_batches(moves: Iterable[tuple[Region, _Move]]) -> Iterator[list[tuple[Region, _Move]]]:
    batch, nbytes = [], 0
    for box, move in moves:
        batch.append((box, move))
        nbytes += move.nbytes
        if nbytes >= _BYTES_AT_ONCE:
            yield batch
            batch, nbytes = [], 0
    yield batch


def _write_together(descriptor: int, moves: Iterable[_Move]) -> None:
    """Write the tiles of several boxes, with one system call for all that follow each other in the file."""
    by_offset = {offset: tile for move in moves for offset, tile in move.tiles.items()}
    if not (offsets := sorted(by_offset)):
        return
    tiles = [by_offset[offset] for offset in offsets]
    for first, stop in _runs(np.array(offsets), np.array([len(tile) for tile in tiles])):
        write_at(descriptor, b"".join(tiles[first:stop]), offsets[first])
    start_writeback(descriptor, offsets[0], offsets[-1] - offsets[0])


class PlacedTiles:
    """Tells a format of its file's tiles, notes where it has left room for them, and then puts them there.

    Its methods raise DamagedTilesError, InputError, RunError or OSError.
    """

    def __init__(
        self, source_of: Callable[[Level], TileSource], map_: OrderedMap, advance: Callable[[int], None]
    ) -> None:
        """`advance` is called often, with the number of voxels that have been written since. It may raise."""
        self._source_of = source_of
        self._map = map_
        self._advance = advance
        self._sizes: dict[str, Array] = {}
        self._placements: list[_Placement] = []
        self._damaged: list[str] = []

    def _over_boxes(self, source: TileSource, work: Callable[[Region], R]) -> Generator[tuple[Region, R]]:
        """Each box with the result of the work on it. A damaged object is noted, so that one run finds them all."""

        def attempt(box: Region) -> list[tuple[Region, R]]:
            try:
                return [(box, work(box))]
            except DamageError:
                if not isinstance(source.array, TiledArray):
                    raise
                self._damaged += source.array.keys_in(box)
                return []

        # Closing waits for the work that is under way.
        with contextlib.closing(self._map(attempt, source.boxes())) as results:
            for result in results:
                yield from result

    def _check_undamaged(self) -> None:
        if self._damaged:
            raise DamagedTilesError(self._damaged)

    def sizes(self, level: Level) -> Array:
        if level.array.name not in self._sizes:
            source = self._source_of(level)
            sizes = np.empty(source.tiling.counts(level.array.shape), np.uint32)
            for box, own in self._over_boxes(source, source.sizes):
                grid = source.tiling.tiles_in(box)
                sizes[grid.slices()] = own.reshape(grid.shape)
                self._advance(0)
            self._check_undamaged()
            self._sizes[level.array.name] = sizes
        return self._sizes[level.array.name]

    def place(self, level: Level, offsets: Array) -> None:
        self._placements.append(_Placement(self._source_of(level), offsets, self.sizes(level)))

    @property
    def layout_number(self) -> int:
        """A number for a tiles file with this layout."""
        digest = hashlib.blake2b(digest_size=8)
        for _, offsets, sizes in self._placements:
            digest.update(np.ascontiguousarray(offsets, np.int64).data)
            digest.update(sizes.data)
        # 0 is no file's number.
        return int.from_bytes(digest.digest()) | 1

    def __bool__(self) -> bool:
        """True if the format has left room for any tiles."""
        return bool(self._placements)

    def _write(self, descriptor: int, file: TilesFile | None) -> None:
        for placement in self._placements:
            array = placement.source.array
            read = functools.partial(placement.move_of, file.number if file else None)
            with contextlib.closing(self._over_boxes(placement.source, read)) as moves:
                for batch in _in_batches(moves):
                    _write_together(descriptor, (move for _, move in batch))
                    for box, move in batch:
                        if file and move.new_index and isinstance(array, TiledArray):
                            file.note_moved(array.keys_in(box)[0], move.new_index)
                        self._advance(box.size)
        self._check_undamaged()

    def copy_into(self, draft: str) -> None:
        """Write the tiles into the draft, and leave their objects as they are."""
        with open(draft, "r+b", buffering=0) as file:
            self._write(file.fileno(), None)

    def _copy_around(self, draft: BinaryIO, descriptor: int) -> None:
        """Copy all of the draft that is no tile."""
        spans = sorted(span for placement in self._placements for span in placement.spans())
        size = max(os.fstat(draft.fileno()).st_size, spans[-1][1])
        for (_, start), (stop, _) in itertools.pairwise([(0, 0), *spans, (size, size)]):
            copy_stretch(draft, descriptor, start, stop)
        os.ftruncate(descriptor, size)

    def move_into(self, file: TilesFile, draft: str) -> None:
        """Move the tiles into a tiles file, and give that the rest of the draft."""
        with file.opened(), open(draft, "rb") as source:
            self._write(file.descriptor, file)
            file.remove_others()
            self._copy_around(source, file.descriptor)
