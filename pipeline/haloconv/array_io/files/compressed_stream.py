"""An array inside a file that is compressed as a whole."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from haloconv.array_io.files.array import FileArray, unchunked_shape
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape

ByteReader = Callable[[int, int], bytes]
"""A function that returns a decompressed stream's bytes from a start to a stop. It is safe on several threads."""


@dataclass(frozen=True)
class CompressedStreamArray(FileArray):
    """The values lie in C order, from `offset` in the decompressed stream on. Each chunk is one stretch of them."""

    offset: int
    stored: DType

    @classmethod
    def in_stream(cls, path: str, member: object, description: str, shape: Shape, dtype: DType, offset: int) -> Self:
        chunks = unchunked_shape(shape, dtype.itemsize)
        return cls(path, shape, dtype.newbyteorder("="), chunks, 0, member, description, offset, dtype)

    @abstractmethod
    def open_stream(self, files: contextlib.ExitStack) -> ByteReader:
        """Open the file, which `files` will close."""

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        read_bytes = self.open_stream(files)
        itemsize = self.stored.itemsize

        def read(region: Region) -> Array:
            start = self.offset + int(np.ravel_multi_index(region.start, self.shape)) * itemsize
            return np.frombuffer(read_bytes(start, start + region.size * itemsize), self.stored).reshape(region.shape)

        return read
