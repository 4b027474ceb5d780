"""Writes a Zarr array from the GPU with nvCOMP: whole stored objects cross the link encoded."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haloconv.stopwatch import Stopwatch
from haloconv.storage import codecs
from haloconv.storage.gpu_writer import GpuWriter
from haloconv.storage.link import Buffer, Link, batches
from haloconv.storage.zarr_array import ZarrArray
from haloconv_workers.codecs.chunks import copy_runs
from haloconv_workers.codecs.containers import BloscForm, Numbers
from haloconv_workers.codecs.nvcomp import coarse
from haloconv_workers.layout import Array
from haloconv_workers.region import Shape

_FRAME_BYTES = 128 << 10
"""zstd's largest block. Smaller frames compress worse, and are no faster."""


class _Object(NamedTuple):
    """A chunk or a shard within the packed bytes."""

    key: str
    start: int
    stop: int
    rows: list[int]
    """Its chunks' places among the block's."""
    chunks: dict[Shape, tuple[int, int]]
    """Offset in the object and length, by index within a shard."""


class NvcompWriter(GpuWriter):
    def __init__(self, array: ZarrArray, link: Link) -> None:
        super().__init__(array, link)
        itemsize, shuffle = array.dtype.itemsize, self._compression.shuffle == "byte" and array.dtype.itemsize > 1
        block = min(array.chunk_bytes, _FRAME_BYTES * (itemsize if shuffle else 1))
        # nvCOMP needs each stream to start at a multiple of 4 bytes.
        block -= block % (4 * itemsize) if block > 4 * itemsize else 0
        self._blosc = BloscForm(array.chunk_bytes, block, itemsize, shuffle) if self._compression.is_blosc else None
        self._shuffled = block if self._blosc and shuffle else 0
        self._is_slow = link.means.durable or not array.store.local_path()

    def _arrange(self, indices: list[Shape], sizes: Numbers) -> tuple[list[_Object], Numbers]:
        """Where each object lies in the packed bytes, and where each chunk begins."""
        objects, starts, at, sharding = [], np.empty_like(sizes), 0, self._array.sharding
        for key, chunks in self._by_object({index: i for i, index in enumerate(indices)}).items():
            start, places = at, {}
            for inner, i in chunks.items():
                starts[i], places[inner] = at, (at - start, int(sizes[i]))
                at += int(sizes[i])
            at += sharding.index_bytes if sharding else 0
            objects.append(_Object(key, start, at, list(chunks.values()), places))
        return objects, starts

    def _store_chunks(self, chunks: dict[Shape, int], buffer: Buffer, watch: Stopwatch) -> None:
        runtime, blosc = self._runtime, self._blosc
        positions, lengths = blosc.cuts()[:2] if blosc else np.array([[0], [self._array.chunk_bytes]])
        sources = np.array(list(chunks.values()))[:, None] + positions
        with self._link.encoding:
            _memory, *frames = runtime.compress(sources.ravel(), np.tile(lengths, len(chunks)))
        addresses, sizes = (column.reshape(sources.shape) for column in frames)
        if blosc:
            addresses, sizes = np.where(sizes < lengths, addresses, sources), np.minimum(sizes, lengths)
        offsets, totals = blosc.arrange(sizes) if blosc else (0 * sizes, sizes[:, 0])
        objects, starts = self._arrange(list(chunks), totals + 4 * self._compression.checksum)
        packed = runtime.empty((coarse(objects[-1].stop),), np.dtype(np.uint8))
        targets = runtime.address(packed) + starts[:, None] + offsets
        copy_runs(runtime, addresses.ravel(), targets.ravel(), sizes.ravel())
        runtime.wait()
        watch.lap("encode")
        del _memory
        for batch in batches([one.stop - one.start for one in objects]):
            first, rows = objects[batch.start].start, [row for one in objects[batch] for row in one.rows]
            host = buffer.bytes(objects[batch][-1].stop - first)
            runtime.transfer(runtime.address(packed) + first, host.ctypes.data, host.nbytes)
            watch.lap("download")
            if blosc:
                blosc.write_headers(host, starts[rows] - first, sizes[rows])
            contents = [(one, host[one.start - first : one.stop - first]) for one in objects[batch]]
            self._link.each(lambda pair: self._complete(*pair), contents, self._is_slow)
            watch.lap("write")

    def _complete(self, one: _Object, content: Array) -> None:
        for offset, length in one.chunks.values() if self._compression.checksum else ():
            end = offset + length
            content.data[end - 4 : end] = codecs.checksum(content.data[offset : end - 4])
        if sharding := self._array.sharding:
            content.data[-sharding.index_bytes :] = sharding.encode_index(one.chunks)
        self._put(one.key, content.data)
