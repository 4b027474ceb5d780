"""Reads a Zarr array onto the GPU with nvCOMP: chunks are copied there encoded."""

from __future__ import annotations

import numpy as np

from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io import extents
from haloconv.gpu_io.extents import Extent
from haloconv.gpu_io.gpu_reader import GpuReader
from haloconv.gpu_io.staging import NVCOMP_CODECS, Buffer, batches
from haloconv_workers.codecs import containers
from haloconv_workers.codecs.chunks import Decoded, chunk_rows, copy_runs
from haloconv_workers.core.layout import Numbers
from haloconv_workers.core.region import Shape
from haloconv_workers.cuda.nvcomp import Codec, coarse


class NvcompReader(GpuReader):
    @property
    def _codec(self) -> Codec:
        return NVCOMP_CODECS[self._compression.name]

    def _send(self, batch: list[Extent], address: int, buffer: Buffer, watch: Stopwatch) -> containers.Parsed:
        """Read chunks end to end into pinned memory, check them, and copy them to the device."""
        array = self._array
        (offsets, total) = extents.end_to_end(batch)
        host = buffer.bytes(total + containers.HEADER_BYTES)

        def fetch(part: slice) -> Numbers:
            return extents.fetch(self._chunks, batch[part], host, offsets[part])

        sizes = np.concatenate(self._staging.in_parts(fetch, len(batch), array.store))
        if self._compression.is_blosc:
            parsed = containers.parse_blosc(host, offsets, sizes, array.chunk_bytes, array.dtype.itemsize, self._codec)
        else:
            parsed = containers.parse_zstd(host, offsets, sizes, array.chunk_bytes)
        watch.lap("read")
        self._runtime.transfer(host.ctypes.data, address, host.nbytes)
        watch.lap("upload")
        return parsed

    def _load(self, indices: list[Shape], watch: Stopwatch) -> dict[Shape, Decoded]:
        runtime = self._runtime
        with self._staging.reading.take() as buffer:
            if not (found := extents.find(self._chunks, indices, self._pool)):
                return {}
            offsets, total = extents.end_to_end(found)
            encoded = runtime.empty((coarse(total + containers.HEADER_BYTES),), np.dtype(np.uint8))
            runtime.wait()
            parts = []
            for batch in batches([extent.size for extent in found]):
                address = runtime.address(encoded) + int(offsets[batch.start])
                parts.append(self._send(found[batch], address, buffer, watch).moved(batch.start, address))
        decoded = self._decode([extent.chunk for extent in found], containers.Parsed.joined(parts))
        watch.lap("decode")
        return decoded

    def _decode(self, chunks: list[Shape], parsed: containers.Parsed) -> dict[Shape, Decoded]:
        """The streams' offsets are device addresses."""
        runtime = self._runtime
        (streams, usable, shuffled) = parsed
        memory, starts = chunk_rows(runtime, len(chunks), self._array.chunk_bytes)
        raw = streams.where(streams.raw)
        frames = streams.where(~streams.raw)
        copy_runs(runtime, raw.offset, starts[raw.chunk] + raw.position, raw.size)
        if frames.size.size:
            succeeded = runtime.decompress(
                self._codec, frames.offset, frames.size, starts[frames.chunk] + frames.position, frames.length
            )
            usable[frames.chunk[~succeeded]] = False
        runtime.wait()
        self._staging.too_unusual += int(np.count_nonzero(~usable))
        return {
            index: Decoded(start, block, memory)
            for index, start, block, sound in zip(chunks, starts.tolist(), (shuffled * usable).tolist(), usable)
            if sound or self._load_one(index, start)
        }
