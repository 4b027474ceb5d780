"""Uncompressed values inside a gzipped file."""

from __future__ import annotations

import contextlib
import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from haloconv.array_io.file_array import FileArray, unchunked_shape
from haloconv.stores.inflating import GREATEST_RATIO, GZIP, InflatedStream
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape

_READ_BYTES = 64 << 10


def inflated_start(path: str, count: int) -> bytes:
    """The first bytes that a gzipped file holds. There are none if it is damaged there."""
    with open(path, "rb") as file, contextlib.suppress(zlib.error):
        return zlib.decompressobj(GZIP).decompress(file.read(_READ_BYTES), count)
    return b""


@dataclass(frozen=True)
class GzippedArray(FileArray):
    """Values in C order, from `offset` in the inflated stream on. Each chunk is one stretch of that."""

    offset: int
    stored: DType

    @classmethod
    def at(cls, path: str, member: object, kind: str, shape: Shape, dtype: DType, offset: int) -> GzippedArray:
        needed = offset + math.prod(shape) * dtype.itemsize
        if needed > GREATEST_RATIO * (size := os.path.getsize(path)):
            raise ValueError(f"{path} is cut short: its {size:,} bytes can't inflate to {needed:,}. Copy it again.")
        chunks = unchunked_shape(shape, dtype.itemsize)
        return cls(path, shape, dtype.newbyteorder("="), chunks, 0, member, f"{kind}, gzip", offset, dtype)

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        file = files.enter_context(open(self.name, "rb", buffering=0))  # noqa: SIM115
        itemsize = self.stored.itemsize
        stream = InflatedStream.of_gzip(file.fileno(), self.offset + math.prod(self.shape) * itemsize)

        def read(region: Region) -> Array:
            start = self.offset + int(np.ravel_multi_index(region.start, self.shape)) * itemsize
            return np.frombuffer(stream.read(start, start + region.size * itemsize), self.stored).reshape(region.shape)

        return read
