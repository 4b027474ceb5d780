"""Computes the checksums of objects. A receipt holds the CRC32C of an object's values in C order."""

from __future__ import annotations

import numpy as np

from haloconv.base.crc import crc32c
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Shape, ceil_div

RECEIPT_BYTES = 4


def receipt_for(checksum: int) -> bytes:
    return checksum.to_bytes(RECEIPT_BYTES, "little")


def checksum_of(values: Array) -> int:
    """The checksum of one object."""
    return crc32c(np.ascontiguousarray(values))


class BandChecksums:
    """The checksums of objects that lie side by side along the rows, whose values come a few rows at a time.

    Many threads do this at once, so each slab takes few turns at the GIL, and no new memory.
    """

    def __init__(self, slab: Shape, dtype: np.dtype, object_width: int) -> None:
        """`slab` is the shape of the largest slab."""
        self._width = object_width
        self._by_object = np.empty(slab, dtype).reshape(-1)
        self.checksums = [0] * ceil_div(slab[-1], object_width)

    def add(self, slab: Array) -> None:
        """Continue the checksums with the next whole rows of the band."""
        rows = slab.reshape(-1, slab.shape[-1])
        count = rows.shape[1] // self._width
        whole = rows[:, : count * self._width].reshape(len(rows), count, self._width).swapaxes(0, 1)
        by_object = self._by_object[: whole.size].reshape(whole.shape)
        by_object[...] = whole
        parts = list(by_object.reshape(count, len(rows) * self._width))
        if count < len(self.checksums):
            parts.append(np.ascontiguousarray(rows[:, count * self._width :]))
        self.checksums = list(map(crc32c, parts, self.checksums))
