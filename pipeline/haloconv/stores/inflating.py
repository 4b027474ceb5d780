"""Reads a gzipped file or a deflated member of a zip file in any order, without inflating it from its start each time.

Libraries for this, such as indexed_gzip, begin every read at a seek point. Their index then grows with the file, or
else each read inflates a share of the whole file. Here a read goes on from where an earlier one ended.
"""

from __future__ import annotations

import copy
import os
import threading
import zlib

GZIP_MAGIC = b"\x1f\x8b"
GZIP = 31
"""zlib's `wbits` for a gzip header and checksum."""
GREATEST_RATIO = 1032
"""No deflated stream inflates to more than this many times its size."""

_BARE = -15
"""zlib's `wbits` for a stream with no header and no checksum."""
_PIECE_BYTES = 1 << 20
_READ_BYTES = 64 << 10
_RECENT_POINTS = 32


class _Cursor:
    """A position in the inflated stream, with the state from which to go on."""

    def __init__(self, descriptor: int, offset: int, wbits: int) -> None:
        self.position = 0
        self.crc = 0
        """The CRC-32 of all that lies before the position. In a gzipped file it stays 0, since zlib checks that."""
        self._descriptor = descriptor
        self._offset = offset
        self._is_gzip = wbits == GZIP
        self._inflater = zlib.decompressobj(wbits)

    def copy(self) -> _Cursor:
        twin = copy.copy(self)
        twin._inflater = self._inflater.copy()
        return twin

    def read(self, most: int) -> bytes:
        """At least one byte, unless the stream has ended. Raises ValueError or zlib.error."""
        while True:
            packed = os.pread(self._descriptor, _READ_BYTES, self._offset)
            if self._inflater.eof:
                # Some tools write several gzip members in a row.
                if not (self._is_gzip and packed.startswith(GZIP_MAGIC)):
                    return b""
                self._inflater = zlib.decompressobj(GZIP)
            content = self._inflater.decompress(packed, most)
            unused = self._inflater.unused_data if self._inflater.eof else self._inflater.unconsumed_tail
            self._offset += len(packed) - len(unused)
            self.position += len(content)
            if not self._is_gzip:
                self.crc = zlib.crc32(content, self.crc)
            if content:
                return content
            if not packed:
                raise ValueError("the file is cut short")


class InflatedStream:
    """A stream that remembers evenly spaced seek points that it has passed, and where the latest reads ended.

    Each seek point holds zlib's state and its unused input, about 100 kB.
    """

    def __init__(self, start: _Cursor, length: int, seek_points: int, crc: int) -> None:
        self._length = length
        self._crc = crc
        self._interval = max(_PIECE_BYTES, length // seek_points)
        self._points = [start]
        self._recent: list[_Cursor] = []
        self._lock = threading.Lock()

    @classmethod
    def of_gzip(cls, descriptor: int, length: int) -> InflatedStream:
        """The first `length` bytes that a gzipped file holds."""
        return cls(_Cursor(descriptor, 0, GZIP), length, seek_points=512, crc=0)

    @classmethod
    def of_zip_member(cls, descriptor: int, offset: int, length: int, crc: int) -> InflatedStream:
        """The member whose deflated bytes begin at `offset`. It has few seek points, since many are open at once."""
        return cls(_Cursor(descriptor, offset, _BARE), length, seek_points=32, crc=crc)

    def _advance(self, cursor: _Cursor, stop: int) -> bytes:
        next_point = len(self._points) * self._interval
        if not (content := cursor.read(min(_PIECE_BYTES, min(stop, next_point) - cursor.position))):
            raise ValueError("the file ends before its values do")
        if cursor.position == next_point:
            self._points.append(cursor.copy())
        return content

    def read(self, start: int, stop: int) -> bytes:
        """The inflated bytes of a range. Raises ValueError or zlib.error."""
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
            elif cursor.crc != self._crc:
                raise ValueError("its CRC is wrong")
            else:
                # zlib compares gzip's checksum when it meets the end, which follows at once unless there is more data.
                cursor.read(_PIECE_BYTES)
        return b"".join(pieces)
