"""Uncompressed values inside a gzipped file."""

from __future__ import annotations

import contextlib
import math
import os
import zlib
from dataclasses import dataclass

from haloconv.array_io.files.compressed_stream import ByteReader, CompressedStreamArray
from haloconv.stores.inflating import GREATEST_RATIO, GZIP, InflatedStream
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape

_READ_BYTES = 64 << 10


def inflated_start(path: str, count: int) -> bytes:
    """The first bytes that a gzipped file holds. There are none if it is damaged there."""
    with open(path, "rb") as file, contextlib.suppress(zlib.error):
        return zlib.decompressobj(GZIP).decompress(file.read(_READ_BYTES), count)
    return b""


@dataclass(frozen=True)
class GzippedArray(CompressedStreamArray):
    @classmethod
    def at(cls, path: str, member: object, kind: str, shape: Shape, dtype: DType, offset: int) -> GzippedArray:
        needed = offset + math.prod(shape) * dtype.itemsize
        if needed > GREATEST_RATIO * (size := os.path.getsize(path)):
            raise JobError(f"{path} is cut short: its {size:,} bytes can't inflate to {needed:,}.", "Copy it again.")
        return cls.in_stream(path, member, f"{kind}, gzip", shape, dtype, offset)

    def open_stream(self, files: contextlib.ExitStack) -> ByteReader:
        file = files.enter_context(open(self.name, "rb", buffering=0))  # noqa: SIM115
        return InflatedStream.of_gzip(file.fileno(), self.offset + math.prod(self.shape) * self.stored.itemsize).read
