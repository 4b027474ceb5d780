"""The index of a Zarr shard: where each of its chunks lies."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haloconv.array_io.zarr import codecs
from haloconv_workers.core.region import Shape

ABSENT = 2**64 - 1


class Sharding(NamedTuple):
    counts: Shape
    """Chunks in a shard along each axis."""
    index_first: bool = False
    checksum: bool = True

    @classmethod
    def of(cls, shard: Shape, settings: Mapping[str, Any]) -> Sharding | None:
        """Read the sharding codec's settings. Returns None if the index is encoded in an unusual way."""
        index = codecs.common_v3(settings.get("index_codecs") or codecs.INDEX_CODECS)
        if index is None or index.name != "none":
            return None
        counts = tuple(a // b for a, b in zip(shard, settings["chunk_shape"]))
        return cls(counts, settings.get("index_location") == "start", index.checksum)

    @property
    def index_bytes(self) -> int:
        return 16 * math.prod(self.counts) + (4 if self.checksum else 0)

    @property
    def index_range(self) -> tuple[int, int | None]:
        return (0, self.index_bytes) if self.index_first else (-self.index_bytes, None)

    def parse(self, index: bytes) -> NDArray[np.uint64]:
        """Offset and length by chunk. Raises ValueError."""
        if len(index) != self.index_bytes:
            raise ValueError(f"it has {len(index)} bytes, too few for its index")
        table = np.frombuffer(codecs.without_checksum(index) if self.checksum else index, "<u8").reshape(-1, 2)
        if ((table >= 2**62).any(axis=1) & (table != ABSENT).any(axis=1)).any():
            raise ValueError("its index is not valid")
        return table.reshape(*self.counts, 2)

    def encode_index(self, locations: Mapping[Shape, tuple[int, int]]) -> bytes:
        """The index for these chunks' offsets and lengths."""
        table = np.full((*self.counts, 2), ABSENT, "<u8")
        for inner, location in locations.items():
            table[inner] = location
        return table.tobytes() + (codecs.checksum(table.tobytes()) if self.checksum else b"")
