"""Finds and fetches a Zarr array's encoded chunks, many at a time."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from haloconv.storage import bulk, codecs
from haloconv.storage.zarr_array import Chunks
from haloconv_workers.codecs.containers import Numbers
from haloconv_workers.layout import Array
from haloconv_workers.region import Shape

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
    """Those that are stored. `pool` asks a server."""
    array, folder = chunks.array, chunks.array.store.local_path()
    if not folder:
        return list(filter(None, pool.map(lambda index: _locate(chunks, index), indices)))
    if array.sharding:
        return list(filter(None, (_locate(chunks, index) for index in indices)))
    keys, most = list(map(array.object_key, indices)), _most_bytes(chunks)
    files = map(Extent, indices, keys, itertools.repeat(0), bulk.stat([folder + key for key in keys])[0].tolist())
    return list(filter(None, (one if 0 <= one.size <= most else _locate(chunks, one.chunk) for one in files)))


def end_to_end(extents: Sequence[Extent]) -> tuple[Numbers, int]:
    """Where each begins, and where the last ends."""
    edges = np.cumsum([0, *(extent.size for extent in extents)])
    return edges[:-1], int(edges[-1])


def fetch(chunks: Chunks, extents: Sequence[Extent], out: Array, offsets: Numbers) -> Numbers:
    """Read up to `bulk.MOST_OPEN` chunks to these offsets, and check them. Returns their sizes without checksums."""
    store, checked = chunks.array.store, bool(chunks.array.common and chunks.array.common.checksum)
    sizes: Numbers = np.array([extent.size for extent in extents])
    done = np.zeros(len(extents), bool)
    assert (offsets + sizes).max() <= out.nbytes
    if folder := store.local_path():
        paths, starts = [folder + extent.key for extent in extents], [extent.start for extent in extents]
        done = bulk.read(paths, starts, out.ctypes.data + offsets, sizes) & (sizes >= 4)
        if checked:
            ends = (offsets + sizes)[done] - 4
            done[done] = (codecs.checksums(out, offsets[done], ends) == out[ends[:, None] + np.arange(4)]).all(axis=1)
    for i in np.flatnonzero(~done).tolist():
        extent, content = extents[i], out.data[offsets[i] : offsets[i] + sizes[i]]
        with chunks.blaming(extent.chunk):
            if store.read_into(extent.key, extent.start, content) != len(content):
                raise ValueError("the object ends before the chunk does")
            if checked:
                codecs.without_checksum(content)
    return sizes - 4 * checked
