"""Checks a classic netCDF file's header and length before the netCDF library opens it.

The library can crash on a damaged header, and gives zeros for values that a file lacks. The layout is that of the
"File Format Specifications" in the netCDF User's Guide: CDF-1, CDF-2 with 64-bit offsets, and CDF-5 with 64-bit counts.
"""

from __future__ import annotations

import math
import os
from typing import BinaryIO, NamedTuple

from haloconv.base import limits
from haloconv_workers.core.errors import JobError

_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}
_DIMENSIONS_TAG = 10
_VARIABLES_TAG = 11
_ATTRIBUTES_TAG = 12
_LONGEST_NAME = 256
_MOST_DIMENSIONS = 1024
"""The library's limits for a name, and for the dimensions of one variable."""


class _Variable(NamedTuple):
    offset: int
    size: int
    """In bytes. For a variable along the unlimited dimension, that of one record."""
    has_records: bool


def _padded(size: int) -> int:
    return size + -size % 4


class _HeaderReader:
    """Reads the fields of a header in turn. Raises EOFError where the file ends, and ValueError for other damage."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        version = self._bytes(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def _bytes(self, size: int) -> bytes:
        if self._file.tell() + size > limits.HEADER_BYTES:
            raise ValueError("it claims to be absurdly long")
        if len(content := self._file.read(size)) < size:
            raise EOFError
        return content

    def _number(self, size: int) -> int:
        return int.from_bytes(self._bytes(size), "big")

    def count(self) -> int:
        return self._number(self._count_bytes)

    def list_length(self, tag: int) -> int:
        found = self._number(4)
        length = self.count()
        if found != tag and (found or length):
            raise ValueError("a list has the wrong tag")
        return length

    def _skip_name(self) -> None:
        if not 0 < (length := self.count()) <= _LONGEST_NAME:
            raise ValueError(f"a name has {length:,} bytes")
        self._bytes(_padded(length))

    def _itemsize(self) -> int:
        if (number := self._number(4)) not in _TYPE_BYTES:
            raise ValueError(f"there is no type {number}")
        return _TYPE_BYTES[number]

    def dimension(self) -> int:
        """A dimension's length, which is 0 for the unlimited one."""
        self._skip_name()
        return self.count()

    def skip_attributes(self) -> None:
        for _ in range(self.list_length(_ATTRIBUTES_TAG)):
            self._skip_name()
            itemsize = self._itemsize()
            self._bytes(_padded(itemsize * self.count()))

    def variable(self, lengths: list[int]) -> _Variable:
        self._skip_name()
        if (ndim := self.count()) > _MOST_DIMENSIONS:
            raise ValueError(f"a variable has {ndim:,} dimensions")
        dimensions = [self.count() for _ in range(ndim)]
        if max(dimensions, default=-1) >= len(lengths):
            raise ValueError("a variable has a dimension that doesn't exist")
        shape = [lengths[number] for number in dimensions]
        self.skip_attributes()
        size = self._itemsize() * math.prod(filter(None, shape))
        # The stated size is left unused, since it overflows for large variables.
        self.count()
        return _Variable(self._number(self._offset_bytes), size, shape[:1] == [0])


def _end_of_values(file: BinaryIO) -> int:
    """The offset just after the last value that a header describes."""
    header = _HeaderReader(file)
    records = header.count()
    lengths = [header.dimension() for _ in range(header.list_length(_DIMENSIONS_TAG))]
    header.skip_attributes()
    variables = [header.variable(lengths) for _ in range(header.list_length(_VARIABLES_TAG))]
    ends = [variable.offset + variable.size for variable in variables if not variable.has_records]
    if records:
        in_record = [variable for variable in variables if variable.has_records]
        # A record of only one variable is not padded.
        record_bytes = sum(_padded(variable.size) if len(in_record) > 1 else variable.size for variable in in_record)
        ends += [variable.offset + (records - 1) * record_bytes + variable.size for variable in in_record]
    return max(ends, default=0)


def check_header(path: str) -> None:
    """Raise JobError if a classic netCDF file has a damaged header, or is shorter than that says."""
    try:
        with open(path, "rb") as file:
            is_whole = _end_of_values(file) <= os.path.getsize(path)
    except EOFError:
        is_whole = False
    except ValueError as error:
        raise JobError(f"{path} has no valid netCDF header: {error}.", "Check what wrote it.") from None
    if not is_whole:
        raise JobError(f"{path} is cut short.", "Copy it again.")
