"""One array that is put together from the arrays of many files: the days of a series, or the tiles of a map."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from haloconv.array_io.array import IoResources, Reader, StoredArray, cells_in, finish_all
from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.array_io.readers import open_reader
from haloconv.array_io.sampling import spread
from haloconv.axes.matching import aligned
from haloconv.stores.store import REQUESTS, Entry
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div, slab_shape
from haloconv_workers.steps.unpack import Unpack

_SAMPLED_PIECES = 8
_OPEN_PIECES = 64
_CELLS_A_PIECE = 4
"""The index of a sparse mosaic has larger cells, so that it has at most this many for each piece."""
_BATCH_BYTES = 4 << 20
"""A thread reads whole chunks of one piece, with about this many bytes together."""


class Piece(NamedTuple):
    """A box of one stored array, and where it lies in a mosaic."""

    array: StoredArray
    unpack: Unpack
    region: Region
    """The part of the mosaic that the piece fills."""
    axes: tuple[int | None, ...]
    """For each axis of the piece's array, the mosaic's axis. None takes a single index, such as one band."""
    corner: Shape
    """The first index that is taken along each axis of the piece's array."""

    def stored(self, part: Region) -> Region:
        """The region of the piece's array that holds a part of the mosaic."""
        spans = part.moved([-start for start in self.region.start]).spans
        return Region.of([(0, 1) if axis is None else spans[axis] for axis in self.axes]).moved(self.corner)

    def along_mosaic(self, values: Sequence[int], default: int) -> Shape:
        """Rearrange one number for each of the array's axes into one for each of the mosaic's."""
        by_axis = dict(zip(self.axes, values))
        return tuple(by_axis.get(axis, default) for axis in range(len(self.region.start)))


class PieceIndex:
    """Finds the pieces that a region touches, in a time that doesn't grow with the number of pieces."""

    def __init__(self, shape: Shape, regions: Sequence[Region]) -> None:
        self.shape = shape
        self._regions = regions
        cell = [int(length) for length in np.median([region.shape for region in regions], axis=0)]
        while math.prod(counts := list(map(ceil_div, shape, cell))) > _CELLS_A_PIECE * len(regions):
            cell[counts.index(max(counts))] *= 2
        self.cell = tuple(cell)
        self.cells: dict[Shape, list[int]] = {}
        """The numbers of the pieces in each cell of a regular grid. A cell that has none is absent."""
        for number, region in enumerate(regions):
            for index in cells_in(region, self.cell):
                self.cells.setdefault(index, []).append(number)

    def touching(self, region: Region) -> list[int]:
        """The numbers of the pieces that share voxels with a region, in rising order."""
        near = {number for index in cells_in(region, self.cell) for number in self.cells.get(index, ())}
        return sorted(number for number in near if self._regions[number].intersection(region).size)

    def under(self, number: int) -> list[int]:
        """The earlier pieces that a piece overlaps."""
        return [other for other in self.touching(self._regions[number]) if other < number]

    @functools.cached_property
    def is_covered(self) -> bool:
        """Whether every voxel lies in some piece."""
        return all(map(self._covers, Region.whole(self.shape).split(self.cell)))

    def _covers(self, box: Region) -> bool:
        parts = [self._regions[number].intersection(box) for number in self.touching(box)]
        if box in parts or sum(part.size for part in parts) < box.size:
            return box in parts
        # The pieces' edges cut the box into a few smaller ones, and each of those is either covered or not.
        edges = [sorted(set(itertools.chain(*spans))) for spans in zip(box.spans, *(part.spans for part in parts))]
        covered = np.zeros([len(along) - 1 for along in edges], bool)
        for part in parts:
            covered[tuple(slice(along.index(a), along.index(b)) for along, (a, b) in zip(edges, part.spans))] = True
        return bool(covered.all())


@dataclass(frozen=True, kw_only=True)
class _PiecesListing(Listing):
    """The listing of a mosaic. Its objects are the cells of its index, and all of them count as stored."""

    pieces: Mapping[int, Listing] = field(compare=False)
    """The listing of each piece in those cells."""

    @property
    def absent(self) -> int:
        return sum(listing.absent for listing in self.pieces.values())


@dataclass(frozen=True)
class Mosaic(StoredArray):
    """Where pieces overlap, the last one that has no hole there counts. What no piece covers has the fill value."""

    pieces: tuple[Piece, ...]
    piece_index: PieceIndex = field(compare=False)
    unpacks: bool
    """Whether each piece's scale and holes are applied as it is read. Otherwise all pieces are stored alike."""

    @property
    def objects(self) -> Shape:
        return self.piece_index.cell

    def encoding(self) -> str:
        return f"{len(self.paths()):,} files; {self.pieces[0].array.encoding()}"

    def paths(self) -> list[str]:
        return list(dict.fromkeys(path for piece in self.pieces for path in piece.array.paths()))

    def _list_piece(self, number: int) -> tuple[Entry, Listing]:
        """A piece's objects as one entry, and its listing without the digests that the entry has summed."""
        array = self.pieces[number].array
        listing = array.list_objects(list(map(range, array.shape)))
        return Entry("", sum(listing.sizes), sum(listing.versions)), dataclasses.replace(listing, sizes=(), versions=())

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        grid = ObjectGrid.holding(indices, self.objects)
        cells = {index: numbers for index, numbers in self.piece_index.cells.items() if grid.includes(index)}
        numbers = sorted(set(itertools.chain(*cells.values())))
        with ThreadPoolExecutor(REQUESTS) as pool:
            listed = dict(zip(numbers, pool.map(self._list_piece, numbers)))
        summed = Listing.of(grid, ((index, listed[number][0]) for index in cells for number in cells[index]))
        pieces = {number: listing for number, (_, listing) in listed.items()}
        newest = max((listing.newest or 0 for listing in pieces.values()), default=0)
        nbytes = sum(listing.nbytes for listing in pieces.values())
        return _PiecesListing(grid, grid.size, None, newest, summed.sizes, summed.versions, nbytes, pieces=pieces)

    def identity(self) -> Any:
        arrangement = [
            (os.path.basename(array.paths()[0]), dataclasses.astuple(unpack), *region, axes, corner)
            for array, unpack, region, axes, corner in self.pieces
        ]
        sampled = spread(len(self.pieces), _SAMPLED_PIECES)
        return {
            "shape": self.shape,
            "dtype": self.dtype.name,
            "pieces": hashlib.sha256(repr(arrangement).encode()).hexdigest(),
            "sample": [self.pieces[number].array.identity() for number in sampled],
        }

    def is_sampled_whole(self) -> bool:
        return len(self.pieces) <= _SAMPLED_PIECES and all(piece.array.is_sampled_whole() for piece in self.pieces)

    def listed_array(self, number: int) -> StoredArray:
        """A piece's array with its own listing, by which its reader notices a change."""
        array = self.pieces[number].array
        listing = self.listing.pieces.get(number) if isinstance(self.listing, _PiecesListing) else None
        return dataclasses.replace(array, listing=listing) if listing else array

    def is_absent(self, region: Region) -> bool:
        return not self.piece_index.touching(region)

    def first_missing(self, region: Region) -> str | None:
        for number in self.piece_index.touching(region):
            piece = self.pieces[number]
            if missing := self.listed_array(number).first_missing(piece.stored(piece.region.intersection(region))):
                return missing
        return None

    def reader(self, io: IoResources) -> Reader:
        return _MosaicReader(self, io)


def _batches(array: StoredArray, region: Region) -> Iterator[Region]:
    counts = slab_shape(tuple(map(ceil_div, region.shape, array.chunks)), _BATCH_BYTES // array.chunk_bytes)
    return region.split([count * length for count, length in zip(counts, array.chunks)])


class _MosaicReader:
    def __init__(self, mosaic: Mosaic, io: IoResources) -> None:
        self._mosaic = mosaic
        self._io = io
        # An array names its chunks in the cache, so it must outlive its reader.
        self._array = functools.cache(mosaic.listed_array)
        self._readers: Cache[Reader] = Cache(_OPEN_PIECES)
        # The pieces' readers wait for the worker's own pools, so they can't run in those.
        self._pool = ThreadPoolExecutor(io.cores, "haloconv-mosaic")

    def _layers(self, region: Region) -> list[list[int]]:
        """The pieces in a region, in layers. No two pieces of a layer overlap, and each lies on the layers before."""
        depths: dict[int, int] = {}
        layers = collections.defaultdict(list)
        for number in self._mosaic.piece_index.touching(region):
            depths[number] = 1 + max(
                (depths.get(other, -1) for other in self._mosaic.piece_index.under(number)), default=-1
            )
            layers[depths[number]].append(number)
        return list(layers.values())

    def _paste(self, number: int, stored: Region, region: Region, out: Array, is_on_top: bool) -> None:
        """Read the part `stored` of a piece's array into `out`, which holds `region` of the mosaic."""
        piece = self._mosaic.pieces[number]
        values = np.empty(stored.shape, piece.array.dtype)
        self._readers.get(number, lambda: open_reader(self._array(number), self._io))(stored, values)
        values = aligned(values, piece.axes, out.ndim)
        offset = piece.along_mosaic([start - corner for start, corner in zip(stored.start, piece.corner)], 0)
        target = out[Region.whole(values.shape).moved(piece.region.start).moved(offset).slices(region)]
        if self._mosaic.unpacks:
            unpacked = np.empty(values.shape, out.dtype)
            piece.unpack.rescale(values, unpacked)
            unpacked[piece.unpack.holes(values)] = np.nan
            np.copyto(target, unpacked, where=not is_on_top or ~np.isnan(unpacked))
        else:
            np.copyto(target, values, where=not is_on_top or ~(piece.unpack.holes(values) | np.isnan(values)))

    def __call__(self, region: Region, out: Array, /) -> None:
        layers = self._layers(region)
        if len(layers) > 1 or not self._mosaic.piece_index.is_covered:
            out[...] = self._mosaic.fill
        for depth, layer in enumerate(layers):
            pastes = []
            for number in layer:
                piece = self._mosaic.pieces[number]
                for stored in _batches(piece.array, piece.stored(piece.region.intersection(region))):
                    pastes.append(self._pool.submit(self._paste, number, stored, region, out, depth > 0))
            finish_all(pastes)
