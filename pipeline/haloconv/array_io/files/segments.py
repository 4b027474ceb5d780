"""Reads the segments of a file: a TIFF's strips and tiles, HDF5's chunks, or the tiles of a FITS image.

The format's library says once where the segments lie. After that, any thread reads and decodes them without a lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from haloconv.array_io.files.array import FileArray, Filler, FillingArray, unchunked_shape
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

_MOST_SKIPPED = 0.25
"""Neighbouring segments are read with one request, unless over this share of its bytes would belong to none."""
_LARGE_REQUEST = 4 << 20
"""A request for more bytes is first compared with the file's size, since pread allocates whatever it is asked for."""
_BYTES_A_SEGMENT = 64
"""About what the position and the size of one segment take in memory."""

_Slices = tuple[slice, ...]


def gathered(segment: Shape, shape: Shape, itemsize: int) -> Shape:
    """A chunk of whole segments. Small ones are read many at a time, since each chunk costs some time in Python."""
    counts = unchunked_shape(tuple(map(ceil_div, shape, segment)), math.prod(segment) * itemsize)
    return tuple(min(length, count * n) for length, count, n in zip(shape, counts, segment))


def read_bytes(descriptor: int, offset: int, size: int) -> bytes:
    """Read exactly this stretch of a file. Raises OSError or ValueError."""
    is_beyond_end = size > _LARGE_REQUEST and offset + size > os.fstat(descriptor).st_size
    if is_beyond_end or len(content := os.pread(descriptor, size, offset)) < size:
        raise ValueError("the file is cut short")
    return content


def read_segments(descriptor: int, offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[memoryview]:
    """The stored bytes of some segments. Neighbours are read with one request. Raises OSError or ValueError."""
    first = min(offsets, default=0)
    length = max(map(operator.add, offsets, sizes), default=0) - first
    if (1 - _MOST_SKIPPED) * length <= sum(sizes):
        together = memoryview(read_bytes(descriptor, first, length))
        return (together[offset - first : offset - first + size] for offset, size in zip(offsets, sizes))
    return (memoryview(read_bytes(descriptor, offset, size)) for offset, size in zip(offsets, sizes))


class Segments(NamedTuple):
    """Where the segments of an array lie in its file. They are numbered in C order."""

    shape: Shape
    """The shape of one segment."""
    counts: Shape
    offsets: Sequence[int]
    sizes: Sequence[int]
    """The stored bytes of each segment, or 0 for one that was never written."""
    decode: Callable[[memoryview, int], Array]
    """Gives a segment's values from its bytes and its number. It is safe on several threads."""
    unwritten: float
    """The value of a segment that was never written."""
    decode_into: Callable[[memoryview, Array], bool] | None = None
    """A shortcut for `decode`, which fills an array of a whole segment's shape. It returns False if it can't."""

    def _parts(self, region: Region) -> Iterator[tuple[int, _Slices, _Slices]]:
        """Each segment that a region touches: its number, and the shared box within it and within the region."""
        along_axes = []
        for axis, ((start, stop), n) in enumerate(zip(region.spans, self.shape)):
            stride = math.prod(self.counts[axis + 1 :])
            spans = ((i, max(start, i * n), min(stop, i * n + n)) for i in range(start // n, ceil_div(stop, n)))
            along_axes.append(
                [(i * stride, slice(a - i * n, b - i * n), slice(a - start, b - start)) for i, a, b in spans]
            )
        for combination in itertools.product(*along_axes):
            terms, taken, filled = zip(*combination)
            yield sum(terms), taken, filled

    def fill(self, descriptor: int, region: Region, out: Array) -> None:
        """Fill `out` with a region. Raises OSError, ValueError or the decoder's own error."""
        stored = []
        for number, taken, filled in self._parts(region):
            if self.sizes[number]:
                stored.append((number, taken, filled))
            else:
                out[filled] = self.unwritten
        offsets = [int(self.offsets[number]) for number, _, _ in stored]
        sizes = [int(self.sizes[number]) for number, _, _ in stored]
        for (number, taken, filled), content in zip(stored, read_segments(descriptor, offsets, sizes)):
            part = out[filled]
            if not (self.decode_into and part.shape == self.shape and self.decode_into(content, part)):
                part[...] = self.decode(content, number)[taken]


@dataclass(frozen=True)
class SegmentedArray(FillingArray):
    """An array whose segments have been located. It is made in the process that reads it."""

    segments: Segments = field(compare=False)

    @classmethod
    def of(cls, array: FileArray, segments: Segments) -> SegmentedArray:
        shared = {own.name: getattr(array, own.name) for own in dataclasses.fields(FileArray) if own.init}
        return cls(**shared, segments=segments)

    @property
    def index_bytes(self) -> int:
        return _BYTES_A_SEGMENT * len(self.segments.offsets)

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        return functools.partial(self.segments.fill, self.descriptor(files))
