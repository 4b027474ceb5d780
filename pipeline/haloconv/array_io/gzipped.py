"""Uncompressed values inside a gzipped file, read in any order without inflating it from its start each time.

Libraries for this, such as indexed_gzip, begin every read at a seek point. Their index then grows with the file, or
else each read inflates a share of the whole file. Here a read goes on from where an earlier one ended.
"""

from __future__ import annotations

import contextlib
import copy
import math
import os
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from haloconv.array_io.file_array import FileArray, unchunked_shape
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape

MAGIC = b"\x1f\x8b"

_GZIP = 31
"""zlib's `wbits` for a gzip header and checksum."""
_PIECE_BYTES = 1 << 20
_READ_BYTES = 64 << 10
_SEEK_POINTS = 512
"""Each holds zlib's state and its unused input, about 100 kB."""
_RECENT_POINTS = 32


class _Cursor:
    """A position in the inflated stream, with the state from which to go on."""

    def __init__(self, descriptor: int) -> None:
        self.position = 0
        self._descriptor = descriptor
        self._consumed = 0
        self._inflater = zlib.decompressobj(_GZIP)

    def copy(self) -> _Cursor:
        twin = copy.copy(self)
        twin._inflater = self._inflater.copy()
        return twin

    def read(self, most: int) -> bytes:
        """At least one byte, unless the stream has ended. Raises ValueError or zlib.error."""
        while True:
            packed = os.pread(self._descriptor, _READ_BYTES, self._consumed)
            if self._inflater.eof:
                # Some tools write several gzip members in a row.
                if not packed.startswith(MAGIC):
                    return b""
                self._inflater = zlib.decompressobj(_GZIP)
            content = self._inflater.decompress(packed, most)
            unused = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
            self._consumed += len(packed) - len(unused)
            self.position += len(content)
            if content:
                return content
            if not packed:
                raise ValueError("the file is cut short")


class _Stream:
    """Remembers evenly spaced points that it has passed, and where the latest reads ended."""

    def __init__(self, descriptor: int, length: int) -> None:
        self._length = length
        self._interval = max(_PIECE_BYTES, length // _SEEK_POINTS)
        self._points = [_Cursor(descriptor)]
        self._recent: list[_Cursor] = []
        self._lock = threading.Lock()

    def _advance(self, cursor: _Cursor, stop: int) -> bytes:
        next_point = len(self._points) * self._interval
        if not (content := cursor.read(min(_PIECE_BYTES, min(stop, next_point) - cursor.position))):
            raise ValueError("the file ends before its values do")
        if cursor.position == next_point:
            self._points.append(cursor.copy())
        return content

    def read(self, start: int, stop: int) -> bytes:
        with self._lock:
            before = (point for point in (*self._points, *self._recent) if point.position <= start)
            cursor = max(before, key=lambda point: point.position).copy()
            while cursor.position < start:
                self._advance(cursor, start)
            pieces = []
            while cursor.position < stop:
                pieces.append(self._advance(cursor, stop))
            if stop < self._length:
                self._recent = [*self._recent[1 - _RECENT_POINTS :], cursor]
            else:
                # zlib compares the checksum when it meets the end, which follows at once unless there is more data.
                cursor.read(_PIECE_BYTES)
        return b"".join(pieces)


def inflated_start(path: str, count: int) -> bytes:
    """The first bytes that a gzipped file holds. There are none if it is damaged there."""
    with open(path, "rb") as file, contextlib.suppress(zlib.error):
        return zlib.decompressobj(_GZIP).decompress(file.read(_READ_BYTES), count)
    return b""


@dataclass(frozen=True)
class GzippedArray(FileArray):
    """Values in C order, from `offset` in the inflated stream on. Each chunk is one stretch of that."""

    offset: int
    stored: DType

    @classmethod
    def at(cls, path: str, member: object, kind: str, shape: Shape, dtype: DType, offset: int) -> GzippedArray:
        chunks = unchunked_shape(shape, dtype.itemsize)
        return cls(path, shape, dtype.newbyteorder("="), chunks, 0, member, f"{kind}, gzip", offset, dtype)

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        file = files.enter_context(open(self.name, "rb", buffering=0))  # noqa: SIM115
        itemsize = self.stored.itemsize
        stream = _Stream(file.fileno(), self.offset + math.prod(self.shape) * itemsize)

        def read(region: Region) -> Array:
            start = self.offset + int(np.ravel_multi_index(region.start, self.shape)) * itemsize
            return np.frombuffer(stream.read(start, start + region.size * itemsize), self.stored).reshape(region.shape)

        return read
