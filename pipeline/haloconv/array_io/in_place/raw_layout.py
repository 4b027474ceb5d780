"""Says at which byte of a file each value of an uncompressed array lies, and moves boxes of values there and back."""

from __future__ import annotations

import errno
import itertools
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from haloconv.array_io.in_place.writeback import start_writeback
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, ceil_div, round_up, slab_shape

_COPIED_BYTES = 2 << 20
"""A box is brought into the file's order in parts of about so many bytes."""


def write_at(descriptor: int, content: bytes | memoryview, offset: int) -> None:
    """Write all of the content at an offset of a file. Raises OSError."""
    while (count := os.pwrite(descriptor, content, offset)) < len(content):
        content = content[count:]
        offset += count


def _read_at(descriptor: int, out: memoryview, offset: int) -> None:
    while (count := os.preadv(descriptor, [out], offset)) < len(out):
        if not count:
            raise OSError(errno.EINVAL, "the file is cut short")
        out = out[count:]
        offset += count


def slabs_of(region: Region, slab: Shape) -> Iterator[Region]:
    """A region in boxes of this shape, which count from the region's own corner."""
    return (part.moved(region.start) for part in Region.whole(region.shape).split(slab))


def _stretches(shape: Shape, box: Region) -> tuple[list[int], int]:
    """The first index of each stretch that a box has in an array in C order, and the length of one stretch."""
    cut_axis = max((axis for axis, length in enumerate(shape) if box.shape[axis] < length), default=0)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    firsts = np.array([box.start[cut_axis] * strides[cut_axis]], np.int64)
    for axis in range(cut_axis):
        firsts = np.add.outer(firsts, np.arange(*box.spans[axis]) * strides[axis]).ravel()
    return firsts.tolist(), box.shape[cut_axis] * strides[cut_axis]


def _spans_by_tile(start: int, stop: int, side: int) -> list[tuple[int, int]]:
    """Cut a span into the end of a tile, whole tiles, and the beginning of a tile, as far as it has those."""
    cuts = {start, min(stop, round_up(start, side)), max(start, stop - stop % side), stop}
    return list(itertools.pairwise(sorted(cuts)))


class RawLayout(NamedTuple):
    """An array that lies in a file from `offset` on: in C order, or plane by plane in tiles, as a TIFF has them."""

    shape: Shape
    stored_dtype: DType
    """The values' dtype in the file's byte order."""
    offset: int
    tile: Shape = ()
    """The rows and columns of a tile. Tiles at a plane's edges are filled up with zeros."""
    flipped_bits: int = 0
    """The bits that are inverted in each stored integer, as FITS does to shift its range."""

    @property
    def _file_shape(self) -> Shape:
        """The shape of the stored values in C order. Tiles have two axes that count them, and two within each."""
        if not self.tile:
            return self.shape
        return *self.shape[:-2], *map(ceil_div, self.shape[-2:], self.tile), *self.tile

    @property
    def end(self) -> int:
        """The offset of the first byte after the array."""
        return self.offset + math.prod(self._file_shape) * self.stored_dtype.itemsize

    def _parts(self, region: Region) -> Iterator[tuple[Region, Region]]:
        """Cut a region into small parts that are boxes of `_file_shape`. A part may reach into the tiles' padding."""
        most = _COPIED_BYTES // self.stored_dtype.itemsize
        if not self.tile:
            yield from ((part, part) for part in slabs_of(region, slab_shape(region.shape, most)))
            return
        outer = region.spans[:-2]
        cuts = [
            _spans_by_tile(start, round_up(stop, side) if stop == length else stop, side)
            for (start, stop), length, side in zip(region.spans[-2:], self.shape[-2:], self.tile)
        ]
        for spans in itertools.product(*cuts):
            tiles = [(start // side, ceil_div(stop, side)) for (start, stop), side in zip(spans, self.tile)]
            within = [(start % side, (stop - 1) % side + 1) for (start, stop), side in zip(spans, self.tile)]
            box = Region.of([*outer, *tiles])
            for slab in slabs_of(box, slab_shape(box.shape, most // Region.of(within).size)):
                in_plane = [
                    (first * side + start, (last - 1) * side + stop)
                    for (first, last), (start, stop), side in zip(slab.spans[-2:], within, self.tile)
                ]
                yield Region.of([*slab.spans[:-2], *in_plane]), Region.of([*slab.spans, *within])

    def _in_file_order(self, values: Array, box: Region) -> Array:
        """A view of a part's values that has the shape of its box."""
        if not self.tile:
            return values
        *outer, down, across, rows, columns = box.shape
        return values.reshape(*outer, down, rows, across, columns).swapaxes(-3, -2)

    def _flipped(self, values: Array) -> Array:
        return values ^ values.dtype.type(self.flipped_bits) if self.flipped_bits else values

    def _transfers(self, box: Region, stored: Array) -> Iterator[tuple[memoryview, int]]:
        """The bytes of each stretch of a box, with their offset in the file."""
        content = stored.reshape(-1).view(np.uint8).data
        firsts, length = _stretches(self._file_shape, box)
        itemsize = self.stored_dtype.itemsize
        size = length * itemsize
        for number, first in enumerate(firsts):
            yield content[number * size : (number + 1) * size], self.offset + first * itemsize

    def write(self, descriptor: int, region: Region, values: Array, before_fsync: bool = False) -> None:
        """Write the values of a region, and no byte that belongs to another. Raises OSError.

        With `before_fsync`, the disk begins on each long stretch while the next is written.
        """
        for part, box in self._parts(region):
            own = self._flipped(values[part.intersection(region).slices(region)])
            if own.shape != part.shape:
                own = np.pad(own, [(0, full - length) for full, length in zip(part.shape, own.shape)])
            stored = np.ascontiguousarray(self._in_file_order(own, box), self.stored_dtype)
            for content, offset in self._transfers(box, stored):
                write_at(descriptor, content, offset)
                if before_fsync:
                    start_writeback(descriptor, offset, len(content))

    def read_into(self, descriptor: int, region: Region, values: Array, spare: Array | None = None) -> None:
        """Fill an array in native byte order with a region. Raises OSError, also if the file is too short.

        `spare` is a flat array of the same dtype. If it is long enough, it saves allocating memory for each part.
        """
        for part, box in self._parts(region):
            inside = part.intersection(region)
            own = values[inside.slices(region)] if inside == part else np.empty(part.shape, values.dtype)
            target = self._in_file_order(own, box)
            is_direct = target.flags.c_contiguous and target.dtype == self.stored_dtype
            stored = target if is_direct else self._room_for(box, spare)
            for out, offset in self._transfers(box, stored):
                _read_at(descriptor, out, offset)
            if not is_direct:
                target[...] = stored
            if inside != part:
                values[inside.slices(region)] = own[inside.slices(part)]
        if self.flipped_bits:
            values ^= values.dtype.type(self.flipped_bits)

    def _room_for(self, box: Region, spare: Array | None) -> Array:
        if spare is None or spare.size < box.size:
            return np.empty(box.shape, self.stored_dtype)
        return spare[: box.size].view(self.stored_dtype).reshape(box.shape)

    def read(self, descriptor: int, region: Region) -> Array:
        """The values of a region, in native byte order. Raises OSError, also if the file is too short."""
        self.read_into(descriptor, region, values := np.empty(region.shape, self.stored_dtype.newbyteorder("=")))
        return values
