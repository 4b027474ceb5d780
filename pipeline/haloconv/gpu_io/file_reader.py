"""Reads an array in a single file, or in a stack of files, onto the GPU."""

from __future__ import annotations

from haloconv.array_io.array import finish_all
from haloconv.array_io.files.array import FileArray
from haloconv.array_io.files.stack import FileStack
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.assembling import read_by_chunk
from haloconv.gpu_io.staging import Staging, chunks_in_a_run, run_bytes
from haloconv_workers.codecs.chunks import Decoded, chunk_rows
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape


class FileReader:
    """A `DeviceReader`. The CPU's cores read runs of chunks into pinned memory, side by side."""

    def __init__(self, array: FileArray | FileStack, staging: Staging) -> None:
        self._array = array
        self._staging = staging
        self._fill = array.filler()

    def read(self, region: Region, out: Array, watch: Stopwatch) -> None:
        read_by_chunk(self._array, self._staging, self._load, region, out, watch)

    def _load(self, indices: list[Shape]) -> dict[Shape, Decoded]:
        staging = self._staging
        memory, rows = chunk_rows(staging.runtime, len(indices), self._array.chunk_bytes)
        # Work that this thread has queued may still use that memory.
        staging.runtime.wait()
        starts = rows.tolist()
        step = chunks_in_a_run(self._array.chunk_bytes)
        runs = [(indices[i : i + step], starts[i : i + step]) for i in range(0, len(indices), step)]
        finish_all([staging.io.pool.submit(self._load_run, *run) for run in runs])
        return {index: Decoded(start, 0, memory) for index, start in zip(indices, starts)}

    def _load_run(self, indices: list[Shape], addresses: list[int]) -> None:
        array = self._array
        nbytes = array.chunk_bytes
        host = self._staging.own_buffer(run_bytes(nbytes) // 2).bytes(addresses[-1] + nbytes - addresses[0])
        for index, address in zip(indices, addresses):
            chunk = host[address - addresses[0] :][:nbytes].view(array.dtype).reshape(array.chunks)
            region = array.chunk_region(index)
            # What lies beyond the array's faces is never read.
            self._fill(region, chunk[region.slices(region)])
        self._staging.runtime.transfer(host.ctypes.data, addresses[0], host.nbytes)
