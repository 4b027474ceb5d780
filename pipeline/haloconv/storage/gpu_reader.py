"""Reads a Zarr array onto the GPU: whole chunks cross the link, and are kept and assembled there."""

from __future__ import annotations

from haloconv.stopwatch import Stopwatch
from haloconv.storage import codecs
from haloconv.storage.array import finish_all
from haloconv.storage.link import Buffer, Link
from haloconv.storage.zarr_array import Chunks, ZarrArray
from haloconv_workers.codecs.chunks import Decoded, assemble, chunk_rows
from haloconv_workers.layout import Array
from haloconv_workers.region import Region, Shape


class GpuReader:
    """The CPU's cores decode the chunks, straight into pinned memory."""

    def __init__(self, array: ZarrArray, link: Link) -> None:
        assert array.common is not None
        self._array, self._link, self._runtime, self._chunks = array, link, link.runtime, Chunks(array)
        self._compression, self._pool = array.common, link.means.pool_for(array.store)

    def read(self, region: Region, out: Array, buffer: Buffer, watch: Stopwatch) -> None:
        """`buffer` is the caller's own."""
        array, indices = self._array, list(self._array.chunks_in(region))
        chunks = self._link.decoded.get(
            array.name, indices, array.chunk_bytes, lambda wanted: self._load(wanted, buffer, watch)
        )
        watch.lap("read")
        first = tuple(a % n for a, n in zip(region.start, array.chunks))
        assemble(self._runtime, chunks, first, array.chunks, array.fill, out)
        # Other threads may free these chunks as soon as this one lets go of them.
        self._runtime.wait()
        watch.lap("upload")

    def _load(self, indices: list[Shape], buffer: Buffer, watch: Stopwatch) -> list[Decoded | None]:
        memory, starts = chunk_rows(self._runtime, len(indices), self._array.chunk_bytes)
        # Work that this thread has queued may still use that memory.
        self._runtime.wait()
        found = finish_all([self._pool.submit(self._load_one, *pair) for pair in zip(indices, starts.tolist())])
        return [Decoded(start, 0, memory) if stored else None for start, stored in zip(starts.tolist(), found)]

    def _load_one(self, index: Shape, address: int) -> bool:
        """False if the chunk isn't stored."""
        values = self._link.own_buffer().bytes(self._array.chunk_bytes)
        with self._chunks.blaming(index):
            if (content := self._chunks.fetch(index)) is None:
                return False
            codecs.decode(content, self._compression, values)
        self._runtime.transfer(values.ctypes.data, address, values.nbytes)
        return True
