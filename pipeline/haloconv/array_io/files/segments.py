"""Reads the segments of a file: a TIFF's strips and tiles, or HDF5's chunks.

The format's library says once where the segments lie. After that, any thread reads and decodes them without a lock.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from haloconv.array_io.files.array import FileArray, Filler, FillingArray, unchunked_shape
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

_MOST_SKIPPED = 0.25
"""Neighbouring segments are read with one request, unless over this share of its bytes would belong to none."""
_BYTES_A_SEGMENT = 64
"""About what the position and the size of one segment take in memory."""

_Slices = tuple[slice, ...]


def gathered(segment: Shape, shape: Shape, itemsize: int) -> Shape:
    """A chunk of whole segments. Small ones are read many at a time, since each chunk costs some time in Python."""
    counts = unchunked_shape(tuple(map(ceil_div, shape, segment)), math.prod(segment) * itemsize)
    return tuple(min(length, count * n) for length, count, n in zip(shape, counts, segment))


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

    def _fetch(self, descriptor: int, numbers: Sequence[int]) -> Iterator[memoryview]:
        spans = [(int(self.offsets[number]), int(self.sizes[number])) for number in numbers]
        first = min(offset for offset, _ in spans)
        length = max(offset + size for offset, size in spans) - first
        # The size is checked first, since pread allocates whatever it is asked for.
        if first + length > os.fstat(descriptor).st_size:
            raise ValueError("the file is cut short")
        is_dense = sum(size for _, size in spans) >= (1 - _MOST_SKIPPED) * length
        together = memoryview(os.pread(descriptor, length, first) if is_dense else b"")
        for offset, size in spans:
            content = together[offset - first :][:size] if is_dense else memoryview(os.pread(descriptor, size, offset))
            if len(content) < size:
                raise ValueError("the file is cut short")
            yield content

    def fill(self, descriptor: int, region: Region, out: Array) -> None:
        """Fill `out` with a region. Raises OSError, ValueError or the decoder's own error."""
        stored = []
        for number, taken, filled in self._parts(region):
            if self.sizes[number]:
                stored.append((number, taken, filled))
            else:
                out[filled] = self.unwritten
        for (number, taken, filled), content in zip(stored, self._fetch(descriptor, [part[0] for part in stored])):
            out[filled] = self.decode(content, number)[taken]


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
        file = files.enter_context(open(self.name, "rb", buffering=0))  # noqa: SIM115
        return functools.partial(self.segments.fill, file.fileno())
