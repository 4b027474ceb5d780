"""Uncompressed values inside a file that bzip2 has compressed."""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from haloconv.array_io.file_array import FileArray, unchunked_shape
from haloconv.base.extras import require
from haloconv.base.units import format_bytes
from haloconv.stores.inflating import GREATEST_RATIO
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape

BZIP2_MAGIC = b"BZh"
_ALWAYS_ALLOWED_BYTES = 1 << 30
"""A small file may hold this much, as a mask of zeros does."""


def greatest_content_bytes(path: str) -> int:
    """The most that is read from a file. A kilobyte of bzip2 can hold more than a gigabyte."""
    return max(_ALWAYS_ALLOWED_BYTES, GREATEST_RATIO * os.path.getsize(path))


@dataclass(frozen=True)
class BzippedArray(FileArray):
    """Values in C order, from `offset` in the decompressed stream on. Each chunk is one stretch of that."""

    offset: int
    stored: DType

    @classmethod
    def at(cls, path: str, member: object, kind: str, shape: Shape, dtype: DType, offset: int) -> BzippedArray:
        require("indexed_bzip2", "fits", "A file that ends in .bz2")
        needed = offset + math.prod(shape) * dtype.itemsize
        if needed > (limit := greatest_content_bytes(path)):
            raise ValueError(
                f"{path} claims to hold {format_bytes(needed)}, over the limit of {format_bytes(limit)} for a bzip2 "
                "file of its size. Unpack it with bunzip2."
            )
        chunks = unchunked_shape(shape, dtype.itemsize)
        return cls(path, shape, dtype.newbyteorder("="), chunks, 0, member, f"{kind}, bzip2", offset, dtype)

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        # The standard library's bz2 starts over whenever it seeks back. This library remembers where each block lies.
        library = require("indexed_bzip2", "fits", "A file that ends in .bz2")
        file = files.enter_context(library.open(self.name, parallelization=1))
        itemsize = self.stored.itemsize
        lock = threading.Lock()

        def read(region: Region) -> Array:
            with lock:
                file.seek(self.offset + int(np.ravel_multi_index(region.start, self.shape)) * itemsize)
                content = file.read(region.size * itemsize)
            if len(content) < region.size * itemsize:
                raise ValueError("the file is cut short")
            return np.frombuffer(content, self.stored).reshape(region.shape)

        return read
