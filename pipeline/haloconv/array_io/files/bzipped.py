"""Uncompressed values inside a file that bzip2 has compressed."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from dataclasses import dataclass

from haloconv.array_io.files.compressed_stream import ByteReader, CompressedStreamArray
from haloconv.base.amounts import format_bytes
from haloconv.base.extras import require
from haloconv.stores.inflating import GREATEST_RATIO
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.layout import DType
from haloconv_workers.core.region import Shape

BZIP2_MAGIC = b"BZh"
_ALWAYS_ALLOWED_BYTES = 1 << 30
"""A small file may hold this much, as a mask of zeros does."""


def greatest_content_bytes(path: str) -> int:
    """The most that is read from a file. A kilobyte of bzip2 can hold more than a gigabyte."""
    return max(_ALWAYS_ALLOWED_BYTES, GREATEST_RATIO * os.path.getsize(path))


@dataclass(frozen=True)
class BzippedArray(CompressedStreamArray):
    @classmethod
    def at(cls, path: str, member: object, kind: str, shape: Shape, dtype: DType, offset: int) -> BzippedArray:
        require("indexed_bzip2", "fits", "A file that ends in .bz2")
        needed = offset + math.prod(shape) * dtype.itemsize
        if needed > (limit := greatest_content_bytes(path)):
            raise JobError(
                f"{path} claims to hold {format_bytes(needed)}, over the limit of {format_bytes(limit)} for a bzip2 "
                "file of its size.",
                "Unpack it with bunzip2.",
            )
        return cls.in_stream(path, member, f"{kind}, bzip2", shape, dtype, offset)

    def open_stream(self, files: contextlib.ExitStack) -> ByteReader:
        # The standard library's bz2 starts over whenever it seeks back. This library remembers where each block lies.
        library = require("indexed_bzip2", "fits", "A file that ends in .bz2")
        file = files.enter_context(library.open(self.name, parallelization=1))
        lock = threading.Lock()

        def read(start: int, stop: int) -> bytes:
            with lock:
                file.seek(start)
                content: bytes = file.read(stop - start)
            if len(content) < stop - start:
                raise ValueError("the file is cut short")
            return content

        return read
