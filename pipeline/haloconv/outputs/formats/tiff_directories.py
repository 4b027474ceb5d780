"""Encodes and reads the directories of a TIFF, each of which describes one plane or one overview.

tifffile and GDAL place the tiles themselves, so neither can describe tiles that workers have encoded or written.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import IO, NamedTuple

import numpy as np

from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import round_up

ASCII, SHORT, LONG, RATIONAL, LONG8, IFD8 = 2, 3, 4, 5, 16, 18
_NUMPY_TYPES = {
    1: "u1",
    ASCII: "u1",
    SHORT: "u2",
    LONG: "u4",
    RATIONAL: "2u4",
    6: "i1",
    7: "u1",
    8: "i2",
    9: "i4",
    10: "2i4",
    11: "f4",
    12: "f8",
    13: "u4",
    LONG8: "u8",
    17: "i8",
    IFD8: "u8",
}
"""The dtype of a value, by TIFF's number for its type."""
_ALIGNMENT = 2
"""TIFF wants each offset to be a multiple of this."""
_MOST_FIELDS = 4096
"""libtiff takes a directory with more fields than this to be damaged."""


class Tag(IntEnum):
    NEW_SUBFILE_TYPE = 254
    IMAGE_WIDTH = 256
    IMAGE_LENGTH = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    IMAGE_DESCRIPTION = 270
    STRIP_OFFSETS = 273
    SAMPLES_PER_PIXEL = 277
    ROWS_PER_STRIP = 278
    STRIP_BYTE_COUNTS = 279
    X_RESOLUTION = 282
    Y_RESOLUTION = 283
    PLANAR_CONFIGURATION = 284
    RESOLUTION_UNIT = 296
    PREDICTOR = 317
    COLOR_MAP = 320
    TILE_WIDTH = 322
    TILE_LENGTH = 323
    TILE_OFFSETS = 324
    TILE_BYTE_COUNTS = 325
    SUB_IFDS = 330
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339
    GDAL_METADATA = 42112
    GDAL_NODATA = 42113


class Field(NamedTuple):
    """The values of one tag."""

    type: int
    length: int
    """The number of values."""
    content: bytes
    """The values, little-endian. A field that is to lie elsewhere has their offset instead."""

    @classmethod
    def of(cls, kind: int, values: int | Sequence[int] | Array) -> Field:
        numbers = np.asarray(values, f"<{_NUMPY_TYPES[kind]}")
        return cls(kind, numbers.size, numbers.tobytes())

    def numbers(self) -> Array:
        return np.frombuffer(self.content, f"<{_NUMPY_TYPES[self.type]}")


Fields = Mapping[int, Field]


class Flavour(NamedTuple):
    """The classic TIFF or BigTIFF, which differ in the width of their offsets and counts."""

    version: tuple[int, ...]
    """The numbers that follow the byte order in the header."""
    offset_type: int
    offset_code: str
    """The `struct` code of an offset, and of a field's length."""
    count_code: str
    """The `struct` code of the number of a directory's fields."""

    @property
    def offset_bytes(self) -> int:
        return struct.calcsize(f"<{self.offset_code}")

    @property
    def entry_code(self) -> str:
        """The `struct` code of an entry: a tag, a type, a length, and the values themselves or else their offset."""
        return f"HH{self.offset_code}{self.offset_bytes}s"

    def offset(self, offset: int) -> bytes:
        return offset.to_bytes(self.offset_bytes, "little")

    def header(self, first_directory: int) -> bytes:
        return struct.pack(f"<2s{len(self.version)}H", b"II", *self.version) + self.offset(first_directory)

    def entry_end(self, fields: Fields, tag: int) -> int:
        """The number of a directory's bytes up to the end of a tag's entry."""
        return struct.calcsize(f"<{self.count_code}" + self.entry_code * sum(own <= tag for own in fields))

    def directory_bytes(self, fields: Fields) -> int:
        """The size of a directory, without the values that don't fit into it. It ends in the offset of the next."""
        return self.entry_end(fields, max(fields)) + self.offset_bytes

    def directory(self, fields: Fields, following: int) -> bytes:
        """A directory whose fields all fit into it. `following` is the offset of the next in its chain, or 0."""
        entries = (struct.pack(f"<{self.entry_code}", tag, *field) for tag, field in sorted(fields.items()))
        return b"".join([struct.pack(f"<{self.count_code}", len(fields)), *entries, self.offset(following)])

    def set_aside(self, fields: Fields, offset: int) -> tuple[dict[int, Field], bytes]:
        """The fields as they fit into a directory, and the values that don't, which are to lie at `offset`."""
        fitting = dict(fields)
        values = []
        for tag, field in fields.items():
            if len(field.content) > self.offset_bytes:
                fitting[tag] = field._replace(content=self.offset(offset))
                values.append(field.content.ljust(round_up(len(field.content), _ALIGNMENT), b"\0"))
                offset += len(values[-1])
        return fitting, b"".join(values)


CLASSIC = Flavour((42,), LONG, "I", "H")
BIG = Flavour((43, 8, 0), LONG8, "Q", "Q")


class DirectoryReader:
    """Reads the directories of any TIFF file with this size. Its methods raise ValueError for a damaged one."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._size = size
        self._order = "<" if self._read(0, 2) == b"II" else ">"
        self._flavour = BIG if self._number("H", 2) == BIG.version[0] else CLASSIC

    def _read(self, offset: int, count: int) -> bytes:
        if offset + count > self._size:
            raise ValueError("it is cut short in its directories")
        self._file.seek(offset)
        return self._file.read(count)

    def _number(self, code: str, offset: int) -> int:
        layout = struct.Struct(self._order + code)
        return int(layout.unpack(self._read(offset, layout.size))[0])

    def _field(self, kind: int, length: int, content: bytes) -> Field:
        dtype = np.dtype(self._order + _NUMPY_TYPES[kind])
        if (size := length * dtype.itemsize) > len(content):
            content = self._read(struct.unpack(self._order + self._flavour.offset_code, content)[0], size)
        values = np.frombuffer(content, dtype, length)
        return Field(kind, length, values.astype(values.dtype.newbyteorder("<")).tobytes())

    def directories(self) -> Iterator[dict[int, Field]]:
        """The fields of each directory in the file's main chain."""
        flavour = self._flavour
        entry = struct.Struct(self._order + flavour.entry_code)
        link = len(flavour.header(0)) - flavour.offset_bytes
        seen = set()
        while offset := self._number(flavour.offset_code, link):
            count = self._number(flavour.count_code, offset)
            if offset in seen or count > _MOST_FIELDS:
                raise ValueError("its directories are damaged")
            seen.add(offset)
            start = offset + struct.calcsize(f"<{flavour.count_code}")
            entries = entry.iter_unpack(self._read(start, count * entry.size))
            yield {tag: self._field(kind, *rest) for tag, kind, *rest in entries if kind in _NUMPY_TYPES}
            link = start + count * entry.size
