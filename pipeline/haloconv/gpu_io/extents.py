"""Finds and fetches a Zarr array's encoded chunks, many at a time."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.array import Chunks
from haloconv_workers.core.layout import Array, Numbers
from haloconv_workers.core.region import Shape

_SLACK_BYTES = 1 << 16


class Extent(NamedTuple):
    """Where a chunk is stored."""

    chunk: Shape
    key: str
    start: int
    size: int


def _most_bytes(chunks: Chunks) -> int:
    return 2 * chunks.array.chunk_bytes + _SLACK_BYTES


def _locate(chunks: Chunks, index: Shape) -> Extent | None:
    with chunks.blaming(index):
        key, start, stop = chunks.locate(index) or ("", 0, None)
        if key and stop is None:
            stop = chunks.array.store.size(key)
            if stop is None:
                chunks.array.check_absent(index)
        if stop is not None and stop - start > _most_bytes(chunks):
            raise ValueError(f"it has {stop - start} bytes, far more than it can decode to")
        return None if stop is None else Extent(index, key, start, stop - start)


def find(chunks: Chunks, indices: Sequence[Shape], pool: Executor) -> list[Extent]:
    """The extents of those chunks that are stored. `pool` is for requests to a server."""
    array = chunks.array
    if listing := array.listing:
        indices = [index for index in indices if listing.has(array.object_of(index))]
    each = map if array.store.local_path() else pool.map
    return list(filter(None, each(lambda index: _locate(chunks, index), indices)))


def end_to_end(extents: Sequence[Extent]) -> tuple[Numbers, int]:
    """Where each begins, and where the last ends."""
    edges = np.cumsum([0, *(extent.size for extent in extents)])
    return edges[:-1], int(edges[-1])


def fetch(chunks: Chunks, extents: Sequence[Extent], out: Array, offsets: Numbers) -> Numbers:
    """Read chunks to these offsets, and check them. Returns their sizes without checksums."""
    array = chunks.array
    checked = bool(array.common and array.common.checksum)
    sizes = []
    for extent, offset in zip(extents, offsets.tolist()):
        content = out.data[offset : offset + extent.size]
        with chunks.blaming(extent.chunk):
            if array.store.read_into(extent.key, extent.start, content) != extent.size:
                raise ValueError("the object ends before the chunk does")
            sizes.append(len(codecs.without_checksum(content) if checked else content))
    return np.array(sizes)
