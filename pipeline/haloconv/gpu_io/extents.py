"""Finds and fetches a Zarr array's encoded chunks, many at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from haloconv.array_io import codecs
from haloconv.array_io.zarr_array import Chunks
from haloconv.stores import bulk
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
    folder = chunks.array.store.local_path()
    if listing := array.listing:
        indices = [index for index in indices if listing.has(array.object_of(index))]
    if not folder:
        return list(filter(None, pool.map(lambda index: _locate(chunks, index), indices)))
    if array.sharding:
        return list(filter(None, (_locate(chunks, index) for index in indices)))
    keys = list(map(array.object_key, indices))
    most = _most_bytes(chunks)
    files = map(Extent, indices, keys, itertools.repeat(0), bulk.stat([folder + key for key in keys])[0].tolist())
    return list(
        filter(None, (extent if 0 <= extent.size <= most else _locate(chunks, extent.chunk) for extent in files))
    )


def end_to_end(extents: Sequence[Extent]) -> tuple[Numbers, int]:
    """Where each begins, and where the last ends."""
    edges = np.cumsum([0, *(extent.size for extent in extents)])
    return edges[:-1], int(edges[-1])


def fetch(chunks: Chunks, extents: Sequence[Extent], out: Array, offsets: Numbers) -> Numbers:
    """Read up to `bulk.MOST_OPEN` chunks to these offsets, and check them. Returns their sizes without checksums."""
    store = chunks.array.store
    checked = bool(chunks.array.common and chunks.array.common.checksum)
    sizes: Numbers = np.array([extent.size for extent in extents])
    done = np.zeros(len(extents), bool)
    assert (offsets + sizes).max() <= out.nbytes
    if folder := store.local_path():
        paths = [folder + extent.key for extent in extents]
        starts = [extent.start for extent in extents]
        done = bulk.read(paths, starts, out.ctypes.data + offsets, sizes) & (sizes >= 4)
        if checked:
            ends = (offsets + sizes)[done] - 4
            done[done] = (codecs.checksums(out, offsets[done], ends) == out[codecs.checksum_places(ends)]).all(axis=1)
    for i in np.flatnonzero(~done).tolist():
        extent = extents[i]
        content = out.data[offsets[i] : offsets[i] + sizes[i]]
        with chunks.blaming(extent.chunk):
            if store.read_into(extent.key, extent.start, content) != len(content):
                raise ValueError("the object ends before the chunk does")
            if checked:
                codecs.without_checksum(content)
    return sizes - 4 if checked else sizes
