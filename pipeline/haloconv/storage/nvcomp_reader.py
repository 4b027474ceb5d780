"""Reads a Zarr array onto the GPU with nvCOMP: chunks cross the link encoded."""

from __future__ import annotations

import numpy as np

from haloconv.stopwatch import Stopwatch
from haloconv.storage import extents
from haloconv.storage.extents import Extent
from haloconv.storage.gpu_reader import GpuReader
from haloconv.storage.link import Buffer, batches
from haloconv_workers.codecs import containers
from haloconv_workers.codecs.chunks import Decoded, chunk_rows, copy_runs
from haloconv_workers.codecs.containers import Numbers
from haloconv_workers.codecs.nvcomp import coarse
from haloconv_workers.region import Shape


class NvcompReader(GpuReader):
    def _send(self, batch: list[Extent], address: int, buffer: Buffer, watch: Stopwatch) -> containers.Parsed:
        """Read chunks end to end into pinned memory, check them, and copy them to the device."""
        array, (offsets, total) = self._array, extents.end_to_end(batch)
        host = buffer.bytes(total + containers.HEADER_BYTES)

        def fetch(part: slice) -> Numbers:
            return extents.fetch(self._chunks, batch[part], host, offsets[part])

        sizes = np.concatenate(self._link.in_parts(fetch, len(batch), array.store))
        if self._compression.is_blosc:
            parsed = containers.parse_blosc(host, offsets, sizes, array.chunk_bytes, array.dtype.itemsize)
        else:
            parsed = containers.parse_zstd(host, offsets, sizes, array.chunk_bytes)
        watch.lap("read")
        self._runtime.transfer(host.ctypes.data, address, host.nbytes)
        watch.lap("upload")
        return parsed

    def _load(self, indices: list[Shape], watch: Stopwatch) -> dict[Shape, Decoded]:
        runtime = self._runtime
        with self._link.reading.take() as buffer:
            if not (found := extents.find(self._chunks, indices, self._pool)):
                return {}
            sizes = [extent.size for extent in found]
            encoded = runtime.empty((coarse(sum(sizes) + containers.HEADER_BYTES),), np.dtype(np.uint8))
            runtime.wait()
            parts = []
            for batch in batches(sizes):
                address = runtime.address(encoded) + sum(sizes[: batch.start])
                parts.append(self._send(found[batch], address, buffer, watch).moved(batch.start, address))
        decoded = self._decode([extent.chunk for extent in found], containers.Parsed.joined(parts))
        watch.lap("decode")
        return decoded

    def _decode(self, chunks: list[Shape], parsed: containers.Parsed) -> dict[Shape, Decoded]:
        """The streams' offsets are device addresses."""
        runtime, (streams, usable, shuffled) = self._runtime, parsed
        memory, starts = chunk_rows(runtime, len(chunks), self._array.chunk_bytes)
        raw, frames = streams.where(streams.raw), streams.where(~streams.raw)
        copy_runs(runtime, raw.offset, starts[raw.chunk] + raw.position, raw.size)
        if frames.size.size:
            succeeded = runtime.decompress(
                frames.offset, frames.size, starts[frames.chunk] + frames.position, frames.length
            )
            usable[frames.chunk[~succeeded]] = False
        runtime.wait()
        self._link.too_unusual += int(np.count_nonzero(~usable))
        return {
            index: Decoded(start, block, memory)
            for index, start, block, sound in zip(chunks, starts.tolist(), (shuffled * usable).tolist(), usable)
            if sound or self._load_one(index, start)
        }
