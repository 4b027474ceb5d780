"""Reads a Zarr array onto the GPU: whole chunks cross to the GPU, and are kept and assembled there."""

from __future__ import annotations

import itertools

from haloconv.array_io.array import finish_all
from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.array import Chunks, ZarrArray
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io import extents
from haloconv.gpu_io.assembling import read_by_chunk
from haloconv.gpu_io.extents import Extent
from haloconv.gpu_io.staging import Staging, chunks_in_a_run, run_bytes
from haloconv_workers.codecs.chunks import Decoded, chunk_rows
from haloconv_workers.codecs.containers import leave_shuffled
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape


class GpuReader:
    """The CPU's cores decode the chunks, straight into pinned memory."""

    def __init__(self, array: ZarrArray, staging: Staging) -> None:
        assert array.common is not None
        self._array = array
        self._staging = staging
        self._runtime = staging.runtime
        self._chunks = Chunks(array)
        self._compression = array.common
        self._pool = staging.io.pool_for(array.store)

    def read(self, region: Region, out: Array, watch: Stopwatch) -> None:
        read_by_chunk(self._array, self._staging, lambda new: self._load(new, watch), region, out, watch)

    def _load(self, indices: list[Shape], watch: Stopwatch) -> dict[Shape, Decoded]:
        """Decode these chunks onto the device. Those that aren't stored are left out of the result."""
        memory, rows = chunk_rows(self._runtime, len(indices), self._array.chunk_bytes)
        # Work that this thread has queued may still use that memory.
        self._runtime.wait()
        starts = rows.tolist()
        if not self._array.store.local_path():
            stored = finish_all([self._pool.submit(self._load_one, *pair) for pair in zip(indices, starts)])
            return {index: Decoded(at, 0, memory) for index, at in itertools.compress(zip(indices, starts), stored)}
        found = extents.find(self._chunks, indices, self._pool)
        step = chunks_in_a_run(self._array.chunk_bytes)
        runs = [(found[i : i + step], starts[i : min(i + step, len(found))]) for i in range(0, len(found), step)]
        shuffled = itertools.chain(*finish_all([self._pool.submit(self._load_run, *run) for run in runs]))
        return {extent.chunk: Decoded(at, block, memory) for extent, at, block in zip(found, starts, shuffled)}

    def _load_run(self, run: list[Extent], addresses: list[int]) -> list[int]:
        """Decode neighbouring chunks, but leave their bytes shuffled for the GPU.

        Returns each one's Blosc block size.
        """
        nbytes = self._array.chunk_bytes
        compression = self._compression._replace(checksum=False)
        shuffled = []
        span = addresses[-1] + nbytes - addresses[0]
        (offsets, total) = extents.end_to_end(run)
        host = self._staging.own_buffer(run_bytes(nbytes)).bytes(span + total)
        encoded = host[span:]
        sizes = extents.fetch(self._chunks, run, encoded, offsets)
        for extent, address, offset, size in zip(run, addresses, offsets, sizes):
            content = encoded.data[offset : offset + size]
            shuffled.append(leave_shuffled(content, self._array.dtype.itemsize) if compression.is_blosc else 0)
            with self._chunks.blaming(extent.chunk):
                codecs.decode(content, compression, host[address - addresses[0] :][:nbytes])
        self._runtime.transfer(host.ctypes.data, addresses[0], span)
        return shuffled

    def _load_one(self, index: Shape, address: int) -> bool:
        """Fetch one chunk with one request, and decode it to a device address. False if it isn't stored."""
        values = self._staging.own_buffer().bytes(self._array.chunk_bytes)
        with self._chunks.blaming(index):
            if (content := self._chunks.fetch(index)) is None:
                return False
            codecs.decode(content, self._compression, values)
        self._runtime.transfer(values.ctypes.data, address, values.nbytes)
        return True
