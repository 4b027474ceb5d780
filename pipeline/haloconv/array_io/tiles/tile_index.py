"""The index with which each object of a `TiledArray` begins. It says where the object's tiles lie::

    as a worker writes it:      | index | tile | tile | tile |

    once its tiles are moved:   | index |      and in a *tiles file*:  | ... | tile | ... | tile | tile | ... |

A tiles file lies in the hidden store, and becomes the output once it has all tiles and its header.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from haloconv.array_io.zarr import codecs
from haloconv.base.crc import crc32c
from haloconv_workers.core.layout import Array

TILES_NAME = re.compile(r"tiles-[0-9a-f]{16}")
"""The name of a tiles file. Its number is a digest of where each tile lies, so no other layout is ever continued."""
IN_OBJECT = 0
"""In the place of a tiles file's number, this says that the tiles follow the index."""
_HEAD = struct.Struct("<QI")
"""The number of the tiles file, and the tiles' checksum. Then come the spans, and the checksum of the index."""
_SPAN = np.dtype([("offset", "<i8"), ("size", "<u4")])
_CHECKSUM_BYTES = 4


def tiles_name(number: int) -> str:
    return f"tiles-{number:016x}"


def index_bytes(tiles: int) -> int:
    """The size of the index of so many tiles."""
    return _HEAD.size + tiles * _SPAN.itemsize + _CHECKSUM_BYTES


def checksum_of(tiles: Sequence[bytes | memoryview]) -> int:
    """The CRC32C of the tiles' bytes, one after another."""
    return crc32c(b"".join(tiles))


def one_after_another(start: int, sizes: Array) -> Array:
    """The offsets of tiles with these sizes, if they follow each other in C order from `start` on."""
    offsets = np.cumsum(sizes, dtype=np.int64).reshape(sizes.shape)
    offsets -= sizes
    offsets += start
    return offsets


class TileIndex(NamedTuple):
    """Where the tiles of one object lie, in their C order."""

    file: int
    """The number of the tiles file, or IN_OBJECT."""
    checksum: int
    offsets: Array
    sizes: Array

    @classmethod
    def before(cls, tiles: Sequence[bytes]) -> TileIndex:
        """The index that these tiles follow in their object."""
        sizes = np.array([len(tile) for tile in tiles], np.uint32)
        return cls(IN_OBJECT, checksum_of(tiles), one_after_another(index_bytes(len(tiles)), sizes), sizes)

    @classmethod
    def parse(cls, content: bytes, tiles: int) -> TileIndex:
        """Read the index of so many tiles from the start of an object. Raises ValueError."""
        if len(content) < index_bytes(tiles):
            raise ValueError("it is cut short")
        body = codecs.without_checksum(content[: index_bytes(tiles)])
        file, checksum = _HEAD.unpack_from(body)
        spans = np.frombuffer(body, _SPAN, offset=_HEAD.size)
        return cls(file, checksum, spans["offset"], spans["size"])

    def encode(self) -> bytes:
        spans = np.empty(len(self.sizes), _SPAN)
        spans["offset"] = self.offsets
        spans["size"] = self.sizes
        body = _HEAD.pack(self.file, self.checksum) + spans.tobytes()
        return body + codecs.checksum(body)

    def spans(self) -> list[tuple[int, int]]:
        """The start and the stop of each tile."""
        return list(zip(self.offsets.tolist(), (self.offsets + self.sizes).tolist()))
